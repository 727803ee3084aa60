"""Puts an agent's disliked and faulty turns into named groups. A turn may be in several."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from _pawl_control.problems.shares import Shares, counts_of
from _pawl_control.problems.traits import Corrections, Trait, fault_traits
from _pawl_control.problems.turns import Turn, faulty_turns, latest_first, one_per_conversation, rated_turns
from _pawl_control.problems.words import Bag, WordTest, word_groups
from _pawl_control.release import Evidence
from _pawl_core import NO_PLAYBOOK, ApiError, Json, VersionState
from _pawl_core.chat import as_assistant_message
from _pawl_core.config import Config
from _pawl_core.privacy import COMMON_WORDS, MASK, PrivacyFilter, possible_names, words_in
from _pawl_store import ServedBy, Store

_MIN_CONVERSATIONS, _MAX_GROUPS = 3, 30
# Words name a group, or enter a lesson's draft, only if this many people used them. With fewer people, all must have.
_MIN_PEOPLE = 3
# A group of words is dropped if this share of its and another group's conversations are in both.
_SAME = 0.8
_EXAMPLES, _LESSON_WORDS, _SHOWN_CHARACTERS = 3, 6, 500
_OTHER = Trait("other", "The rest, which have nothing in common so far")
_WORD_TITLES = {
    "request_words": "Requests that mention {}",
    "comment_words": "Comments that mention {}",
    "calls": "Disliked replies that call {}",
}


@dataclass(frozen=True)
class Group:
    trait: Trait
    # Latest first.
    turns: list[Turn]
    # What it is a share of: "rated" conversations or "all". None for the group of the rest, which has both kinds.
    among: str | None
    # For a group that was found by a word: how many of the conversations with it are disliked, and of those without.
    contrast: Json | None = None

    @cached_property
    def conversations(self) -> list[Turn]:
        return one_per_conversation(self.turns)

    def repeats(self, other: "Group") -> bool:
        own, others = ({turn.conversation for turn in each.turns} for each in (self, other))
        return len(own & others) >= _SAME * len(own | others)


class Problems:
    """A snapshot of one agent's groups, the largest first."""

    def __init__(self, config: Config, store: Store, agent: str) -> None:
        self._config = config
        self._store = store
        self._agent = agent
        self._privacy = PrivacyFilter.of(config.privacy)
        self._rated = rated_turns(store, agent)
        self._faulty, self._since = faulty_turns(store, agent)
        self._disliked = [turn for turn in self._rated if turn.is_disliked]
        # A conversation's turns are alike, so words are tested on one. Which one must not depend on the thumbs.
        self._tested = one_per_conversation(self._rated)
        people = len({turn.person for turn in self._rated + self._faulty})
        self._min_people = min(_MIN_PEOPLE, people + (people == 1 and store.raters.has_several_users(agent)))
        self._request_words = {turn: _words(turn.outline.request) for turn in self._rated}
        self._groups = {self._id_of(each): each for each in self._find_groups()}

    def turns_of(self, group_id: str) -> list[str]:
        """Returns the ids of the group's interactions."""
        if (group := self._groups.get(group_id)) is None:
            raise ApiError(404, f"{self._agent} has no such group of problems now; list them again.", code="not_found")
        return list(dict.fromkeys(turn.outline.id for turn in group.turns))

    def describe(self) -> Json:
        traffic, last_served = self._store.outlines.traffic(self._agent, self._since)
        for turn in self._rated:
            last_served[turn.outline.served_by] = max(turn.outline.created, last_served.get(turn.outline.served_by, 0))
        in_order = self._in_order(last_served)
        shares = {"rated": Shares(counts_of(self._rated), in_order), "all": Shares(traffic, in_order)}
        words = WordTest(self._bags(self._tested, self._request_words), self._min_people)
        return {
            "rated": len(self._tested),
            "disliked": len(one_per_conversation(self._disliked)),
            "searched": shares["all"].total,
            "faulty": len(one_per_conversation(self._faulty)),
            "data": [
                {"id": name, "kind": group.trait.kind, "title": group.trait.title, "among": group.among}
                | _contents(group)
                | (shares[group.among].of(group.turns) if group.among else {"by_version": [], "trend": None})
                | (self._draft(group, words) if group.among else {"lesson": None})
                for name, group in self._groups.items()
            ],
        }

    def _find_groups(self) -> list[Group]:
        corrections = Corrections()

        def changes(turn: Turn) -> Iterator[Trait]:
            for correction in filter(None, (each.correction for each in turn.remarks)):
                yield from corrections.traits(turn.outline, correction)

        found = [
            *_by_trait(self._faulty, lambda turn: fault_traits(turn.outline, self._privacy), "all"),
            *_by_trait(self._disliked, changes, "rated"),
        ]
        by_word = [
            *self._by_word("request_words", self._request_words),
            *self._by_word("comment_words", {turn: _words(turn.comment[:_SHOWN_CHARACTERS]) for turn in self._rated}),
            *self._by_word("calls", {turn: _called(turn) for turn in self._rated}),
        ]
        found += [group for group in by_word if not any(group.repeats(other) for other in found)]
        found = sorted(found, key=lambda group: (-len(group.conversations), group.trait.title))[:_MAX_GROUPS]
        grouped = {turn.conversation for group in found for turn in group.turns}
        rest = latest_first([turn for turn in self._disliked + self._faulty if turn.conversation not in grouped])
        return [*found, Group(_OTHER, rest, None)] if rest else found

    def _by_word(self, kind: str, words: Mapping[Turn, frozenset[str]]) -> Iterator[Group]:
        disliked, liked = (
            self._bags((turn for turn in self._tested if turn.is_disliked is side), words) for side in (True, False)
        )
        for first, *others in word_groups(disliked, liked, self._min_people):
            named = [each if kind == "calls" else f"“{each}”" for each in (first, *others)]
            title = _WORD_TITLES[kind].format(named[0]) + (f", often with {' and '.join(named[1:])}" if others else "")
            hits, misses = (sum(first in bag.words for bag in side) for side in (disliked, liked))
            contrast = {"disliked": hits / len(disliked), "liked": misses / len(liked), "word": first}
            turns = [turn for turn in self._disliked if first in words[turn]]
            yield Group(Trait(kind, title, is_general=False), turns, "rated", contrast)

    def _bags(self, turns: Iterable[Turn], words: Mapping[Turn, frozenset[str]]) -> list[Bag]:
        return [Bag(turn.person, words[turn]) for turn in turns]

    def _id_of(self, group: Group) -> str:
        """It reaches the audit log, which no erasure does, so it is a keyed hash."""
        name = group.contrast["word"] if group.contrast else group.trait.title
        return self._store.subjects.of("problem", self._agent, group.trait.kind, name)

    def _draft(self, group: Group, test: WordTest) -> Json:
        """A lesson reaches every user's prompts, so its draft has nothing that is only one or two people's."""
        trait, is_shared = group.trait, len({turn.person for turn in group.turns}) >= self._min_people
        text = trait.advice if is_shared else ""
        if trait.is_general:
            return {"lesson": {"text": text, "request": None}}
        members = {turn.conversation for turn in group.turns}
        own = [turn for turn in self._tested if turn.conversation in members]
        words: list[str] = []
        for word in test.standing_out(self._bags(own, self._request_words))[:_LESSON_WORDS]:
            uses = [turn.outline.request for turn in own if word in self._request_words[turn]][:_EXAMPLES]
            is_private = any(word in possible_names(each) or word not in self._unmasked(each) for each in uses)
            words += [] if is_private else [word]
        covered = sum(not self._request_words[turn].isdisjoint(words) for turn in own) / max(len(own), 1)
        return {"lesson": {"text": text, "request": " ".join(words)}, "lesson_covers": covered}

    def _unmasked(self, text: str) -> set[str]:
        return words_in(self._privacy.redacted(text).replace(MASK, " "))

    def _in_order(self, last_served: Mapping[ServedBy, float]) -> list[ServedBy]:
        """Sorts versions by when they last served, except that the live one and then any canary come last."""
        evidence, playbooks = Evidence(self._config, self._store, self._agent), self._store.playbooks
        on_trial = evidence.canary, playbooks.in_state(self._agent, VersionState.CANARY)
        versions = [evidence.logged_as(evidence.state.live), on_trial[0] and evidence.logged_as(on_trial[0].version)]
        prompts = [playbooks.live(self._agent), on_trial[1] and on_trial[1].name]
        serving = [(version, prompt) for version in versions for prompt in prompts]

        def place(each: ServedBy) -> tuple[int, float]:
            pair = each.version, each.playbook or NO_PLAYBOOK
            return serving.index(pair) if pair in serving else -1, last_served[each]

        return sorted(last_served, key=place)


def _by_trait(turns: list[Turn], traits_of: Callable[[Turn], Iterable[Trait]], among: str) -> Iterator[Group]:
    by_trait: defaultdict[Trait, list[Turn]] = defaultdict(list)
    for turn in turns:
        for trait in dict.fromkeys(traits_of(turn)):
            by_trait[trait].append(turn)
    # Where some of a wider trait's turns have a group of their own, its group still has them all.
    rare = [trait for trait, own in by_trait.items() if len(one_per_conversation(own)) < _MIN_CONVERSATIONS]
    widened = {trait.wider for trait in rare} | by_trait.keys()
    for trait, own in list(by_trait.items()):
        if trait.wider and trait.wider in widened:
            by_trait[trait.wider] += own
    groups = (Group(trait, latest_first(list(dict.fromkeys(own))), among) for trait, own in by_trait.items())
    return (group for group in groups if len(group.conversations) >= _MIN_CONVERSATIONS)


def _words(text: str) -> frozenset[str]:
    return frozenset(word for word in words_in(text) - COMMON_WORDS if not any(map(str.isdigit, word)))


def _called(turn: Turn) -> frozenset[str]:
    return frozenset(call["function"]["name"] for call in turn.outline.calls)


def _contents(group: Group) -> Json:
    return {
        "conversations": len(group.conversations),
        "users": len({turn.person for turn in group.turns if turn.outline.user}),
        "corrected": len({turn.conversation for turn in group.turns if turn.is_corrected}),
        "contrast": group.contrast,
        "examples": list(map(_example, group.conversations[:_EXAMPLES])),
    }


def _example(turn: Turn) -> Json:
    outline = turn.outline
    corrections = (as_assistant_message(each.correction) for each in turn.remarks if each.correction)
    return {
        "id": outline.id,
        "created": outline.created,
        "version": outline.served_by.version,
        "request": outline.request,
        "reply": _reply_text(outline.calls, outline.answer),
        "error": next((each.content for each in outline.failures), outline.error or "")[:_SHOWN_CHARACTERS],
        "comment": turn.comment[:_SHOWN_CHARACTERS],
        "correction": next((_reply_text(each.get("tool_calls", []), str(each["content"])) for each in corrections), ""),
    }


def _reply_text(calls: list[Json], content: str) -> str:
    made = ("{name}({arguments})".format_map(call["function"]) for call in calls)
    return " ".join([*made, content]).strip()[:_SHOWN_CHARACTERS]

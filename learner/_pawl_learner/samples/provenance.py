"""Keeps what only one user supplied out of the weights, where other users would get it back."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import TypeAlias

from _pawl_core import CONSOLE_USER, Json, Step, text_of
from _pawl_core.chat import leaves, value_at
from _pawl_core.config import PrivacyConfig
from _pawl_core.privacy import COMMON_WORDS, PrivacyFilter, personal_words, word_matches, words_in
from _pawl_learner.model.names import NameFinder
from _pawl_store import Rating, Store, Trust

# Other users' words are looked for in this many of the latest corrections, and of the latest requests.
_SEARCHED = 2000
# The words of a tool call's own syntax.
_CALL_WORDS = {"tool", "call", "name", "arguments", "true", "false", "null"}

# A key and a user.
_Rater: TypeAlias = tuple[str, str | None]


@dataclass(frozen=True)
class Unshared:
    """Finds the words of a correction that came from its rater alone, beside what the privacy filter finds."""

    privacy: PrivacyFilter
    # What the model had before it: the prompt and its own reply.
    context: str
    rater: _Rater
    # For each word, how many of each rater's corrections hold it.
    suppliers: dict[str, Counter[_Rater]]
    # Only these words can be private. With None, any can.
    among: set[str] | None = None
    # Words that do not count as copied, though the context has them.
    repeated: frozenset[str] = frozenset()

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each part of the text that is masked from the loss."""
        yield from self.privacy.spans(text)
        for is_private, run in groupby(word_matches(text), lambda match: self.is_private(match[0].casefold())):
            if is_private:
                words = list(run)
                yield from (match.span() for match in words)
                # What stands between them too, or their layout would be learned. A call's own punctuation is not that.
                gaps = ((before.end(), after.start()) for before, after in pairwise(words))
                yield from ((start, end) for start, end in gaps if '"' not in text[start:end])

    def within(self, correction: str) -> "Unshared":
        """For the model's own text beside a correction, in which no other word can be the rater's."""
        return replace(self, among=set(filter(self.is_private, words_in(correction))))

    def is_private(self, word: str) -> bool:
        if self.among is not None and word not in self.among:
            return False
        # Some scripts have no spaces, so a copied value need not be a whole word of the context.
        is_copied = word in self._known or (not word.isascii() and word in self.context.casefold())
        return (word in self.repeated or not is_copied) and not self.is_shared(word)

    def is_shared(self, word: str) -> bool:
        """One name under two keys may be one person, and a rating with no name may be from any of its key's users."""
        raters = {*self.suppliers.get(word, ()), self.rater}
        unnamed_keys = {key for key, _ in raters} - {key for key, user in raters if user}
        return len({user for _, user in raters if user}) + len(unnamed_keys) > 1

    @cached_property
    def _known(self) -> set[str]:
        return words_in(self.context) | _CALL_WORDS


class Provenance:
    """Knows which of an agent's raters supplied which words."""

    def __init__(self, store: Store, agent: str, trust: Trust, config: PrivacyConfig) -> None:
        self._store = store
        self._agent = agent
        self._trust = trust
        self._privacy = PrivacyFilter.of(config)
        self._finder = NameFinder(config.name_model) if config.filter else None

    def is_one_of_many(self, rating: Rating) -> bool:
        """Whether the rater is one of several named users, and neither trusted nor the operator."""
        return rating.user is not None and not self._is_vouched_for(rating) and self._has_several_users

    def unshared(self, rating: Rating, step: Step, context: str, correction: str) -> Unshared | None:
        """What to mask in a correction of `step`. None where all may be learned, as from a trusted or lone rater."""
        if self._is_vouched_for(rating) or (rating.user is not None and not self._has_several_users):
            return None
        unshared = Unshared(self._privacy, context, (rating.key, rating.user), self._suppliers)
        unshared = replace(unshared, repeated=self._repeated(unshared, step, correction))
        if rating.user is not None:
            return unshared
        # Raters who are not named cannot be told apart, so only what looks personal is kept out.
        if not (self._finder and any(map(unshared.is_private, words_in(correction)))):
            return None
        return replace(unshared, among=personal_words(correction, self._finder.names_in(correction)))

    def in_teachers_reply(self, step: Step) -> PrivacyFilter | Unshared:
        """What to mask there: the names and addresses that its prose repeats from the conversation.

        In a call or in JSON, copying a value is the task, so that is learned as it is from a correction.
        """
        if not self._finder or step.content.lstrip().startswith(("{", "[")):
            return self._privacy
        repeated = (words_in(step.content) & words_in(" ".join(map(text_of, step.messages)))) - COMMON_WORDS
        personal = repeated and repeated & personal_words(step.content, self._finder.names_in(step.content))
        return Unshared(self._privacy, "", ("", None), {}, personal) if personal else self._privacy

    def _repeated(self, unshared: Unshared, step: Step, correction: str) -> frozenset[str]:
        """The words that its rater alone has copied in several corrections. Those teach the value, and not the copying.

        A system prompt is mostly the same for everyone, so of its words only names and addresses count.
        """
        words, (_, user) = words_in(correction) - COMMON_WORDS - _CALL_WORDS - words_in(str(step.tools)), unshared.rater
        again = {each for each in words if self._suppliers.get(each, Counter()).total() > 1}
        again = {each for each in again if not (unshared.is_shared(each) or self._askers[each] - {user})}
        system, conversation = (
            " ".join(text_of(each) for each in step.messages if (each["role"] == "system") == is_system).casefold()
            for is_system in (True, False)
        )
        if (in_system := again & words_in(system)) and self._finder:
            in_system -= personal_words(correction, self._finder.names_in(correction))
        return frozenset(each for each in again - in_system if each in conversation or each in system)

    def _is_vouched_for(self, rating: Rating) -> bool:
        return rating.source in ("import", "judge") or self._trust.is_trusted(rating) or self._is_operator(rating)

    def _is_operator(self, rating: Rating) -> bool:
        if rating.user != CONSOLE_USER:
            return False
        stored = self._store.keys.named(rating.key)
        return stored.role == "admin" if stored else rating.key in ("admin", "anonymous")

    @cached_property
    def _has_several_users(self) -> bool:
        return self._store.raters.has_several_users(self._agent)

    @cached_property
    def _suppliers(self) -> dict[str, Counter[_Rater]]:
        found: defaultdict[str, Counter[_Rater]] = defaultdict(Counter)
        for each in self._store.feedback.latest_corrections(self._agent, _SEARCHED):
            if self._trust.standing(each.key, each.user) != "blocked":
                for word in words_in(_text_of([each.correction, each.retry])):
                    found[word][each.key, each.user] += 1
        return found

    @cached_property
    def _askers(self) -> defaultdict[str, set[str]]:
        """For each word, the named users whose requests hold it."""
        latest = self._store.playbooks.latest_requests(self._agent, _SEARCHED)
        users = {each.id: each.user for each in latest if each.user}
        found = defaultdict(set)
        for interaction, gist in self._store.interactions.gists(users).items():
            for word in words_in(gist.request):
                found[word].add(users[interaction])
        return found


def _text_of(corrections: list[str | Json | None]) -> str:
    return " ".join(str(value_at(corrections, path)) for path in leaves(corrections))

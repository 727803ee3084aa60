"""Says which of a playbook's items are in force, and which of those a request is shown."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import blake2b

import orjson

from _pawl_control.playbooks.tagger import Tagger
from _pawl_core import Json, Lesson, Playbook, PlaybookItem, quoted
from _pawl_core.config import Config
from _pawl_store import Rating, Store, Trust

# A longer request or reply is neither drawn on nor given a draft.
MAX_TEXT_CHARACTERS = 600
_RULES_IN_A_SCOPE, _MAX_CHARACTERS = 6, 16_000
# A small model copies a call that is written as it writes its own, and ignores one that is described.
_DRAFT = "start from {call}, and add only what the request states."


def scope_of(tool: Json) -> str:
    """An item about a tool may use the words of its schema, so only requests that have that very schema get it."""
    function = tool["function"]
    schema = orjson.dumps(function.get("parameters") or {}, option=orjson.OPT_SORT_KEYS)
    return f"{function['name']} {blake2b(schema, digest_size=6).hexdigest()}"


class FittedPlaybook:
    """A playbook's items, with a tagger for each tool that has tagged requests. Making one can take seconds."""

    def __init__(self, items: Sequence[PlaybookItem], earlier: "FittedPlaybook | None" = None) -> None:
        """Keeps the taggers of `earlier` whose requests are unchanged."""
        self.items = items
        self._tagged = defaultdict[str, list[PlaybookItem]](list)
        for each in (each for each in items if each.kind == "tagged"):
            self._tagged[each.scope].append(each)
        self._taggers: dict[str, Tagger] = {
            scope: earlier._taggers[scope]
            if earlier and earlier._tagged.get(scope) == own
            else Tagger([(each.request or "", json.loads(each.text)) for each in own])
            for scope, own in self._tagged.items()
        }

    def without(self, serial: int) -> "FittedPlaybook":
        """Leaves out what was drawn from that feedback alone."""
        return FittedPlaybook([each for each in self.items if each.sources.keys() != {serial}], self)

    def shown_for(self, request: str, tools: Callable[[], list[Json]], lessons: Sequence[Lesson] = ()) -> list[Lesson]:
        """What is alike from request to request comes first, so that it can be cached. Lessons and a draft follow."""
        names = {each.tool for each in self.items if each.scope}
        offered = tools() if names else []
        scopes = [scope_of(each) for each in offered if each["function"]["name"] in names]
        shown = [each.as_lesson for each in self.items if each.kind != "tagged" and each.scope in ("", *scopes)]
        shown += lessons
        taggers = [scope for scope in scopes if scope in self._taggers and len(request) <= MAX_TEXT_CHARACTERS]
        # Only the tool that fits best gets a draft, or the others' would mislead.
        if drafts := {scope: draft for scope in taggers if (draft := self._taggers[scope].draft(request))}:
            best = max(drafts, key=lambda scope: drafts[scope].evidence)
            item = self._tagged[best][0]
            call = json.dumps({"name": item.tool, "arguments": drafts[best].arguments}, ensure_ascii=False)
            condition = "if this tool is called for, " * (len(offered) > 1)
            shown.append(replace(item.as_lesson, request=request, text=condition + _DRAFT.format(call=call)))
        return shown


def with_items(items: list[PlaybookItem], new: list[PlaybookItem]) -> list[PlaybookItem] | None:
    """Returns the playbook with one scope's new items, or None if that would change nothing or make it too long.

    Tagged requests and examples replace the scope's old ones, and rules push out its oldest. An unchanged item keeps
    its id.
    """
    known = {(each.scope, each.request, each.text): each for each in items}
    new = [known.get((each.scope, each.request, each.text), each) for each in new]
    replaced = {(each.scope, each.kind) for each in new if each.kind != "rule"}
    renewed = {each.id for each in new}
    edited = [each for each in items if (each.scope, each.kind) not in replaced and each.id not in renewed] + new
    rules = [each.id for each in edited if new and (each.scope, each.kind) == (new[0].scope, "rule")]
    edited = [each for each in edited if each.id not in rules[:-_RULES_IN_A_SCOPE]]
    size = sum(len(described(each)) for each in edited if each.kind != "tagged")
    return edited if {each.id for each in edited} != {each.id for each in items} and size <= _MAX_CHARACTERS else None


def described(item: PlaybookItem) -> str:
    if item.kind == "tagged":
        return f"Drafts for {item.tool} learn that {quoted(item.request or '')} has {item.text}"
    return item.as_lesson.as_shown


def may_teach(config: Config, trust: Trust, rating: Rating) -> bool:
    """Whether the rater's words, and their conversation's, may be drawn on. Others' ratings only test a playbook."""
    return config.prompts.raters == "all" or trust.is_trusted(rating)


def in_force(config: Config, store: Store, playbook: Playbook | None) -> list[PlaybookItem]:
    """Leaves out an item while any of its feedback is frozen, opted out, quarantined or no longer trusted."""
    if not (playbook and (items := store.playbooks.items(playbook))):
        return []
    trust = store.raters.trust(playbook.agent)
    ratings = store.ratings.by_serial({serial for each in items for serial in each.sources})
    askers = store.playbooks.usable({each.interaction for each in ratings})
    usable = {each.id for each in askers if trust.standing(each.key, each.user) != "blocked"}
    sound = {
        each.serial
        for each in ratings
        if each.interaction in usable and may_teach(config, trust, each) and not trust.why_excluded(each)
    }
    return [each for each in items if each.sources.keys() <= sound]

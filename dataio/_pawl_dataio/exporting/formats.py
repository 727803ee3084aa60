"""The rows of each export: TRL's conversational datasets, and a table of the log."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from _pawl_core import Interaction, Json, Step, conversation_steps, loads_shallow, transcript
from _pawl_core.chat import ArgumentSchema, does_the_same
from _pawl_core.privacy import PrivacyFilter
from _pawl_dataio.exporting.labels import Label, Labelled, LeftOutError


def trl_rows(
    kind: str, interaction: Interaction, step: Step, verdict: Label, privacy: PrivacyFilter, *, masked: bool
) -> Iterator[Json]:
    """A row is one step, so that no loss falls on a tool's result, or on an earlier reply that nobody approved."""
    better = verdict.amendment.applied_to(step) if verdict.amendment else None
    is_changed = better is not None and not does_the_same(step, better)
    good = better or (step if verdict.approval > 0.5 else None)
    good = good if good and _is_sound(good) else None
    bad = step if is_changed or (not better and verdict.approval <= 0.5) else None
    good_origin = "correction" if is_changed else step.origin

    def row(origin: str, replies: dict[str, Step], **more: bool) -> Json:
        whole = {"prompt": step.own_messages} | {column: [_reply(each)] for column, each in replies.items()}
        whole = {column: list(map(_for_templates, messages)) for column, messages in whole.items()}
        hidden = {column: [_masked(each, privacy) for each in messages] for column, messages in whole.items()}
        return {
            **(hidden if masked else whole),
            **more,
            # As text, or a table would give every tool the parameters of all.
            "tools": orjson.dumps(step.tools).decode(),
            **_provenance(interaction),
            "origin": origin,
            "model_labelled": verdict.model_labelled,
            "private": hidden != whole,
        }

    if kind == "dpo":
        if good and bad:
            yield row(step.origin, {"chosen": good, "rejected": bad})
    elif kind == "sft":
        if good:
            yield row(good_origin, {"completion": good})
    else:
        if good:
            yield row(good_origin, {"completion": good}, label=True)
        if bad and _says_something(bad):
            yield row(step.origin, {"completion": bad}, label=False)


def table_row(judged: Labelled, privacy: PrivacyFilter) -> Json:
    """What is plain text has a column of its own, and the rest is JSON.

    The opinion is not masked, since an import would take that for an edit.
    """
    interaction = judged.interaction
    if not (steps := [step for step in conversation_steps(interaction.steps) if _says_something(step)]):
        raise LeftOutError("its reply was empty")
    history = [_masked(each, privacy) for each in steps[0].own_messages]
    system = history.pop(0)["content"] if history and history[0]["role"] == "system" else ""
    asked = history.pop()["content"] if history and history[-1]["role"] == "user" else ""
    earlier = [each for step in steps[:-1] for each in transcript(step.content, step.tool_calls, step.tool_results)]
    reply = _masked(_reply(steps[-1]), privacy)
    return {
        "prompt": asked,
        "response": reply["content"],
        "tool_calls": _json(reply.get("tool_calls", [])),
        **opinion_cells(judged),
        "model_labelled": any(each.model_labelled for each in judged.verdicts.values()),
        "origin": steps[-1].origin,
        **_provenance(interaction),
        "created": datetime.fromtimestamp(interaction.created, UTC),
        "system": system,
        "history": _json(history),
        "steps": _json([_masked(each, privacy) for each in earlier]),
        "tools": _json(steps[-1].tools),
    }


def opinion_cells(judged: Labelled) -> Json:
    """The table has one opinion for a whole reply. Failing that, it has that of the least liked step."""
    verdicts = sorted(judged.verdicts.values(), key=lambda each: each.approval)
    verdict = judged.verdicts.get(None) or next(iter(verdicts), None)
    amendment = next((each.amendment for each in verdicts if each.amendment), None)
    approval = round(verdict.approval, 4) if verdict else None
    return {
        "rating": "up" if approval == 1 else "down" if approval == 0 else "",
        "score": "" if approval in (None, 0, 1) else approval,
        "comment": "\n".join(dict.fromkeys(judged.comments)),
        "correction": amendment.content if amendment else "",
        "correction_calls": _json(amendment.tool_calls) if amendment else "",
    }


def _provenance(interaction: Interaction) -> Json:
    """No value is null, since `datasets` takes a column's type from the first rows."""
    return {
        "id": interaction.id,
        "created": interaction.created,
        "user": interaction.user or "",
        "conversation_id": interaction.conversation,
        "version": interaction.version,
        "revision": interaction.revision,
    }


def _reply(step: Step) -> Json:
    (reply,) = transcript(step.content, step.tool_calls, [])
    return reply | {"reasoning_content": step.reasoning} if step.reasoning else reply


def _for_templates(message: Json) -> Json:
    """They expect a call's arguments as an object."""
    if "tool_calls" not in message:
        return message
    calls = [call | {"function": call["function"] | {"arguments": _arguments(call)}} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _arguments(call: Json) -> Json | str:
    text: str = call["function"]["arguments"]
    with suppress(orjson.JSONDecodeError):
        if isinstance(arguments := loads_shallow(text or "{}"), dict):
            return arguments
    return text


def _is_sound(step: Step) -> bool:
    """Whether it is fit to imitate."""
    schemas = step.schemas
    calls_are_valid = all(
        (name := call["function"]["name"]) in schemas and ArgumentSchema(schemas[name]).accepts(_arguments(call))
        for call in step.tool_calls
    )
    return _says_something(step) and step.finish_reason != "length" and calls_are_valid


def _says_something(step: Step) -> bool:
    return bool(step.content.strip() or step.tool_calls)


def _masked(message: Json, privacy: PrivacyFilter) -> Json:
    """Not the ids of calls, which look like keys."""
    texts = {name: privacy.redacted(message[name]) for name in ("content", "reasoning_content") if message.get(name)}
    calls = [
        call | {"function": call["function"] | {"arguments": _masked_arguments(call, privacy)}}
        for call in message.get("tool_calls", ())
    ]
    return message | texts | ({"tool_calls": calls} if calls else {})


def _masked_arguments(call: Json, privacy: PrivacyFilter) -> Any:
    """JSON text stays JSON."""
    if not isinstance(given := call["function"]["arguments"], str):
        return privacy.redacted_within(given)
    masked = privacy.redacted_within(parsed := _arguments(call))
    return given if masked == parsed else masked if isinstance(masked, str) else orjson.dumps(masked).decode()


def _json(objects: list[Json]) -> str:
    return orjson.dumps(objects).decode() if objects else ""

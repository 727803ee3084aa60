"""Finds implicit signals in the log."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

from _pawl_core import Feedback, Interaction, Json, Step, conversation_steps, last_request
from _pawl_core.config import SignalsConfig
from _pawl_store import AgentState, Store

_HEARD_PER_RUN = 2048
_ERROR_CHARACTERS = 500


def unscanned(store: Store, line: AgentState, signals: SignalsConfig, limit: int = _HEARD_PER_RUN) -> list[str]:
    listens = signals.regenerated or signals.next_message or signals.tool_error
    return store.signal_scan.unscanned(line.name, limit) if listens else []


def listen(
    store: Store,
    line: AgentState,
    signals: SignalsConfig,
    tones: Callable[[Sequence[str]], list[float | None]],
    limit: int,
) -> None:
    """Reading a message costs a pass of the model, so it stops after `limit` of them."""
    heard, said = [], []
    for interaction in filter(None, map(store.interactions.get, unscanned(store, line, signals))):
        heard.append(interaction.id)
        guess = partial(_guess, interaction)
        if signals.tool_error:
            for fields in _tool_errors(interaction):
                store.feedback.infer(guess(interaction.id, "tool_error", 0, **fields))
        if signals.regenerated and (replaced := store.signal_scan.replaced_by(interaction)):
            store.feedback.infer(guess(replaced, "regenerated", 0))
        if signals.next_message and interaction.parent and (text := last_request(interaction.messages[:1]).strip()):
            said.append((partial(guess, interaction.parent, "next_message"), text))
        if len(said) == limit:
            break
    for (feedback, _), approval in zip(said, tones([text for _, text in said]), strict=True):
        if approval is not None:
            store.feedback.infer(feedback(approval))
    store.signal_scan.mark(heard)


def _guess(shown_by: Interaction, interaction_id: str, signal: str, approval: float, **fields: Json) -> Feedback:
    rating: Json = {"rating": "up" if approval else "down", **fields}
    return Feedback(interaction_id, shown_by.key, shown_by.user, shown_by.created, "implicit", signal=signal, **rating)


def _tool_errors(interaction: Interaction) -> Iterator[Json]:
    """The error is a hint. Where the model put the call right at its next step, that is a correction."""
    steps = conversation_steps(interaction.steps)
    for step, following in zip_longest(steps, steps[1:]):
        for result in step.tool_results:
            if result.failed and not result.outage and step.finish_reason != "length":
                mended = following and _only_call_if_sound(following, result.name)
                yield {
                    "target": "call",
                    "part": result.call_id,
                    "comment": result.content[:_ERROR_CHARACTERS],
                    "correction": {"role": "assistant", "tool_calls": [mended]} if mended else None,
                }


def _only_call_if_sound(step: Step, name: str) -> Json | None:
    worked = [(result.name, result.failed) for result in step.tool_results] == [(name, False)]
    return step.tool_calls[0] if worked and len(step.tool_calls) == 1 else None

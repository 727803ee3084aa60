"""Credit assignment: which turns and decisions a rating is about. All are pure functions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from random import Random

from _pawl_core import Step
from _pawl_learner.types import Completion, Example

# The shares of a rating that go to the turn before the rated one, and to the one before that.
EARLIER_TURN_SHARES = (0.5, 0.25)
# A rating of a whole conversation goes in full to this many turns before the last.
CONVERSATION_TURNS = 7
# The closing text of a turn that made listed choices is trained this often.
CLOSING_TEXT_CHANCE = 0.25


def thin_closing_text(example: Example, rng: Random) -> Example:
    """Usually drops the answer that follows a turn's tool calls.

    The thumb says little about that text, which can cost as much to compute as the rest of the turn. The decision
    to stop calling is always kept. Were only calls reinforced, the model would never stop.
    """
    *steps, closing = example.completions
    if example.from_teacher or not example.has_choices or closing.calls or rng.random() < CLOSING_TEXT_CHANCE:
        return example
    return replace(example, completions=[*steps, *_only_the_opening(closing)])


def without_prose(example: Example) -> Example:
    """Of each step that made no call, keeps only the decision to answer."""
    steps = [each for step in example.completions for each in ([step] if step.calls else _only_the_opening(step))]
    return replace(example, completions=steps)


def _only_the_opening(step: Completion) -> list[Completion]:
    if step.opening is None:
        return []
    return [replace(step, tokens=step.tokens[: step.opening.position + 1], form=[], choices={}, wording={})]


def start_of_loop(steps: Sequence[tuple[Step, Completion]]) -> list[Completion]:
    """The first decision to make the last step's calls over again, if there is one.

    A model that loops until it is cut off gives only broken turns, so it could never be taught to stop otherwise.
    """
    for (before, _), (step, reply) in pairwise(steps):
        repeats = [call["function"] for call in step.tool_calls] == [call["function"] for call in before.tool_calls]
        if repeats and reply.opening and reply.opening.called:
            return _only_the_opening(reply)
    return []


def allow_switches(examples: Sequence[Example]) -> list[Example]:
    """Decides where answering is a valid alternative to a disliked call, and calling to a disliked answer.

    Doing nothing must not be an easy way out, so the other way has to be one that users are seen to like.
    """
    liked: Counter[tuple[bool, bool]] = Counter()
    seen: Counter[tuple[bool, bool]] = Counter()
    for example in examples:
        for reply in example.completions:
            way = (reply.follows_tool, bool(reply.calls))
            seen[way] += 1
            liked[way] += example.approval > 0.5

    def approval(way: tuple[bool, bool]) -> float:
        # A few imagined dislikes, so that stray thumbs do not settle it.
        return liked[way] / (seen[way] + 3)

    def decide(reply: Completion) -> Completion:
        if reply.opening is None:
            return reply
        own, other = (reply.follows_tool, bool(reply.calls)), (reply.follows_tool, not reply.calls)
        never_tried_a_tool = not reply.calls and not reply.follows_tool
        nothing_else_to_blame = bool(reply.calls) and not (reply.choices or reply.wording)
        # Answering after a tool has run is not doing nothing, so it need only be liked better than calling on.
        bar = min(approval(own), 0.5) if reply.follows_tool and reply.calls else 0.5
        allowed = never_tried_a_tool or nothing_else_to_blame or approval(other) > bar
        return replace(reply, opening=replace(reply.opening, may_switch=allowed))

    return [replace(example, completions=[decide(reply) for reply in example.completions]) for example in examples]

"""The `thumbs` recipe's rules for sharing a rating out and for replay. All are pure functions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from random import Random

from pawl_core._records import Step
from pawl_core._store.ratings import Replayable
from pawl_learner._samples import Reply, Sample

NAME = "thumbs"

# The shares of a rating that go to the turn before the rated one, and to the one before that.
EARLIER_TURN_SHARES = (0.5, 0.25)
# A rating of a whole conversation goes in full to this many turns before the last.
CONVERSATION_TURNS = 7
# The share that goes to the closing text of a turn that made listed choices.
CLOSING_TEXT_SHARE = 0.25
# Replay treats this many of the latest ratings alike. All the older ones together get half as much, so that they
# cannot hold back a rule that has changed.
_FRESH_RATINGS = 512
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def is_held_out(serial: int, share: float) -> bool:
    """Spread evenly over ratings' serial numbers, and over every second or third one too."""
    return serial * _GOLDEN_RATIO % 1 > 1 - share


def replay_order(pool: Sequence[Replayable], rng: Random) -> list[str]:
    """A random order that favours seldom trained ratings, and gives each thumb an equal share.

    At first the rare ups hold the right answers. Later the rare downs hold the mistakes that are left.
    """
    sizes = Counter(each.approval > 0.5 for each in pool)
    ages = {each.interaction: age for age, each in enumerate(reversed(pool))}

    def wait(each: Replayable) -> float:
        staleness = max(ages[each.interaction] / _FRESH_RATINGS, 1) ** 3
        return rng.expovariate(1) * sizes[each.approval > 0.5] * max(each.times_trained, 1) * staleness

    return [each.interaction for each in sorted(pool, key=wait)]


def thin_closing_text(sample: Sample, rng: Random) -> Sample:
    """Gives closing text its share by keeping it that often, which costs less than weighing it down."""
    if sample.has_choices and not sample.replies[-1].calls and rng.random() >= CLOSING_TEXT_SHARE:
        return replace(sample, replies=sample.replies[:-1])
    return sample


def start_of_loop(steps: Sequence[tuple[Step, Reply]]) -> list[Reply]:
    """The first decision to make the last step's calls over again, if there is one.

    A model that loops until it is cut off gives only broken turns, so it could never be taught to stop otherwise.
    """
    for (before, _), (step, reply) in pairwise(steps):
        repeats = [call["function"] for call in step.tool_calls] == [call["function"] for call in before.tool_calls]
        if repeats and (opening := reply.opening) and opening.called:
            decision = reply.tokens[: opening.position + 1]
            return [replace(reply, tokens=decision, form=[], choices={}, wording={})]
    return []


def allow_switches(samples: Sequence[Sample]) -> list[Sample]:
    """Decides where answering is a valid alternative to a disliked call, and calling to a disliked answer.

    Doing nothing must not be an easy way out, so the other way has to be one that users are seen to like.
    """
    liked: Counter[tuple[bool, bool]] = Counter()
    seen: Counter[tuple[bool, bool]] = Counter()
    for sample in samples:
        for reply in sample.replies:
            way = (reply.follows_tool, bool(reply.calls))
            seen[way] += 1
            liked[way] += sample.approval > 0.5

    def approval(way: tuple[bool, bool]) -> float:
        # A few imagined dislikes, so that stray thumbs do not settle it.
        return liked[way] / (seen[way] + 3)

    def decide(reply: Reply) -> Reply:
        if reply.opening is None:
            return reply
        own, other = (reply.follows_tool, bool(reply.calls)), (reply.follows_tool, not reply.calls)
        never_tried_a_tool = not reply.calls and not reply.follows_tool
        nothing_else_to_blame = bool(reply.calls) and not (reply.choices or reply.wording)
        # Answering after a tool has run is not doing nothing, so it need only be liked better than calling on.
        bar = min(approval(own), 0.5) if reply.follows_tool and reply.calls else 0.5
        allowed = never_tried_a_tool or nothing_else_to_blame or approval(other) > bar
        return replace(reply, opening=replace(reply.opening, may_switch=allowed))

    return [replace(sample, replies=[decide(reply) for reply in sample.replies]) for sample in samples]

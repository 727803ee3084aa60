"""Works out which of a reply's decisions its thumb was about, from the thumbs on other replies.

The model is a noisy OR. A reply is right only if all its decisions are, and each has a hazard of being wrong: the
rate of its kind, plus a share of the doubt with which it was sampled, plus a rate for departing from the user's words.
The rates are fitted by expectation maximisation. A reply is judged by rates that leave out its own thumb, so that one
slip cannot vouch for itself. A comment that names an argument raises the hazards of that argument's decisions.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from _pawl_learner.types import Completion, Example, Mismatch

# A decision's kind is its token, and this many tokens of the call's syntax before it, which name the argument.
_CONTEXT = 2
# The two rates that all replies share: that of doubt, and that of errors which no decision explains.
_DOUBT, _UNEXPLAINED = "doubt", "unexplained"
# A rate starts at this, with the weight of one use. Few kinds of decision are ever wrong, and doubt is taken as it is.
_PRIOR_RATE = 0.005
_PRIOR_RATES: dict[Hashable, float] = {_DOUBT: 1, _UNEXPLAINED: 0.1, **dict.fromkeys(Mismatch, 0.5)}
# The least hazard of an argument that a comment names. After the thumbs-down, it is right one time in five or so.
_CRITICISED_HAZARD = 1
_ITERATIONS = 20
# Keeps a very long reply's chance of being right off 0.
_MAX_HAZARD = 50
# A word after a text's first is routine if the model doubted it less than this, and this share of its uses were liked.
_ROUTINE_DOUBT, _ROUTINE_APPROVAL = 0.1, 0.25


_Totals: TypeAlias = defaultdict[Hashable, float]


class _Risk(NamedTuple):
    """One way in which a reply could be wrong. Its hazard is its exposure times the rate of its kind."""

    step: int
    position: int | None
    kind: Hashable
    exposure: float
    # Whether it is a word that the model was sure of, given the words before it.
    is_continuation: bool = False


def with_blame(examples: Sequence[Example], others: Sequence[Example], noise: float) -> list[Example]:
    """Gives each example its `chances_right`, bar corrections. The `others` are only evidence.

    So are the replies that were corrected. Without those, an agent whose users correct it would seem never to err.
    """
    rated = list(filter(_shares_a_thumb, (*examples, *others)))
    replaced = [each.replaced for each in (*examples, *others) if each.replaced]
    chances = iter(chances_right(rated + replaced, noise))
    return [replace(each, chances_right=next(chances)) if _shares_a_thumb(each) else each for each in examples]


def _shares_a_thumb(example: Example) -> bool:
    """What is left of a broken call has no decision, and would pass for an error that nothing explains."""
    return not example.corrected and any(step.choices or step.wording or step.opening for step in example.completions)


def chances_right(examples: Sequence[Example], noise: float) -> list[list[dict[int, float]]]:
    """For each example and each of its steps: by position, the chance that the decision there was right."""
    risks = [[_Risk(0, None, _UNEXPLAINED, 1), *_risks_in(example.completions)] for example in examples]
    risks = _without_routine_words(risks, [example.approval for example in examples])
    # By kind, for each example and for all together: the exposure, and the expected number of errors.
    uses = [_add(defaultdict(float), each, (risk.exposure for risk in each)) for each in risks]
    errors: list[_Totals] = [defaultdict(float) for _ in examples]
    all_uses: _Totals = defaultdict(float)
    all_errors: _Totals = defaultdict(float)
    for each in risks:
        _add(all_uses, each, (risk.exposure for risk in each))

    criticised = list(map(_criticised_among, risks, examples))

    def hazards_of(at: int) -> tuple[list[float], float]:
        """An example's hazards before its thumb, and the factor by which the thumb changes the chance of any error."""
        rates = {
            kind: (max(all_errors[kind] - errors[at][kind], 0) + _PRIOR_RATES.get(kind, _PRIOR_RATE))
            / (all_uses[kind] - own + 1)
            for kind, own in uses[at].items()
        }
        hazards = [risk.exposure * rates[risk.kind] for risk in risks[at]]
        for numbers in criticised[at]:
            scale = max(_CRITICISED_HAZARD / sum(hazards[number] for number in numbers), 1)
            for number in numbers:
                hazards[number] *= scale
        right, approval = math.exp(-min(sum(hazards), _MAX_HAZARD)), examples[at].approval
        if_right = approval * (1 - noise) + (1 - approval) * noise
        return hazards, (1 - if_right) / (right * if_right + (1 - right) * (1 - if_right))

    for _ in range(_ITERATIONS):
        for at in range(len(examples)):
            hazards, factor = hazards_of(at)
            before, errors[at] = errors[at], _add(defaultdict(float), risks[at], (factor * each for each in hazards))
            for kind, count in errors[at].items():
                all_errors[kind] += count - before[kind]

    def chances_of(at: int) -> list[dict[int, float]]:
        hazards, factor = hazards_of(at)
        steps: list[defaultdict[int, float]] = [defaultdict(float) for _ in examples[at].completions]
        # An unexplained error is a reason to learn less from an up, but none to push any one decision down.
        spread = 1 + examples[at].approval * hazards[0] / (sum(hazards[1:]) or 1)
        for risk, hazard in zip(risks[at], hazards, strict=True):
            if risk.position is not None:
                steps[risk.step][risk.position] += spread * hazard
        return [{position: 1 + factor * math.expm1(-hazard) for position, hazard in each.items()} for each in steps]

    return list(map(chances_of, range(len(examples))))


def _risks_in(turn: Sequence[Completion]) -> Iterator[_Risk]:
    for step, completion in enumerate(turn):
        syntax: list[int] = []
        last_word = None
        opening = completion.opening.position if completion.opening else None
        for position, token in enumerate(completion.tokens):
            is_word = position in completion.wording and position not in completion.choices
            if position not in completion.blameless and (
                is_word or position in completion.choices or position == opening
            ):
                doubt = -math.expm1(completion.logprobs[position]) if completion.logprobs else None
                is_continuation = is_word and last_word is not None and doubt is not None and doubt < _ROUTINE_DOUBT
                # Where a text ends, its last word is not part of the kind, or the end would share that word's blame.
                goes_on = is_word and position + 1 in completion.wording
                kind = (*syntax[-_CONTEXT:], last_word if goes_on else None, token)
                yield _Risk(step, position, kind, 1, is_continuation)
                if mismatch := completion.mismatches.get(position):
                    yield _Risk(step, position, mismatch, 1)
                if doubt is not None:
                    yield _Risk(step, position, _DOUBT, doubt)
            last_word = token if is_word else None
            if not is_word:
                syntax.append(token)


def _criticised_among(risks: Sequence[_Risk], example: Example) -> list[list[int]]:
    """For each argument that a comment names, the numbers of its risks."""
    groups = (
        [number for number, risk in enumerate(risks) if risk.step == step and risk.position in positions]
        for step, completion in enumerate(example.completions)
        for positions in completion.criticised
    )
    return [each for each in groups if each]


def _without_routine_words(risks: list[list[_Risk]], approvals: Sequence[float]) -> list[list[_Risk]]:
    """A word that every such value has, like a date's month, would take the blame for all that goes wrong near it."""
    uses: _Totals = defaultdict(float)
    likes: _Totals = defaultdict(float)
    for own, approval in zip(risks, approvals, strict=True):
        _add(uses, own, [1] * len(own))
        _add(likes, own, [approval] * len(own))

    def is_routine(risk: _Risk) -> bool:
        return risk.is_continuation and likes[risk.kind] >= _ROUTINE_APPROVAL * (uses[risk.kind] + 1)

    return [[risk for risk in own if not is_routine(risk)] for own in risks]


def _add(totals: _Totals, risks: Sequence[_Risk], amounts: Iterable[float]) -> _Totals:
    for risk, amount in zip(risks, amounts, strict=True):
        totals[risk.kind] += amount
    return totals

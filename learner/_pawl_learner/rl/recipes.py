"""Each recipe as a choice of small functions, and the one function that applies any of them to a batch."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Literal

from _pawl_core.config import MethodName, RecipeName
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.objectives import policy_losses as losses
from _pawl_learner.objectives.likelihood import token_logprobs
from _pawl_learner.objectives.policy_gradient import PolicyGradient
from _pawl_learner.objectives.policy_losses import Loss
from _pawl_learner.rl import advantages, shaping, weights
from _pawl_learner.rl.trajectories import Group, Trajectory, all_equal, pass_rate
from _pawl_learner.types import Sample

# A rated turn's loss is a sum over its tokens, and a recipe's is a mean. This puts an episode on a par with a turn.
EPISODE_WEIGHT = 32

Mask = Callable[[Trajectory], str | None]


@dataclass(frozen=True)
class Recipe:
    advantage: Callable[[Group], list[list[float]]] = advantages.against_group
    scale: Callable[[Group, Sequence[Group]], float] = advantages.group_spread
    loss: Callable[[Group], Loss] = lambda _: losses.clipped
    weigh: Callable[[weights.Lengths], list[list[float]]] = weights.per_episode
    masks: tuple[Mask, ...] = ()
    # "refill" drops them too, and waits for a whole batch of others.
    equal_groups: Literal["drop", "refill", "train", "shape"] = "drop"
    replays_verdicts: bool = False


def _without_a_baseline(success: float) -> Recipe:
    return Recipe(partial(advantages.by_outcome, success=success), advantages.unscaled, equal_groups="train")


_CLIP_HIGHER = partial(losses.clipped, high=0.28)

RECIPES: dict[RecipeName, Recipe] = {
    "anchored-grpo": Recipe(advantage=advantages.by_step, replays_verdicts=True),
    "grpo": Recipe(),
    "dr-grpo": Recipe(scale=advantages.unscaled, weigh=weights.fixed_length),
    "dapo": Recipe(
        loss=lambda _: _CLIP_HIGHER, weigh=weights.per_token, masks=(shaping.overlong,), equal_groups="refill"
    ),
    "cispo": Recipe(scale=advantages.batch_spread, loss=lambda _: losses.cispo, weigh=weights.per_task),
    "lite-ppo": Recipe(scale=advantages.batch_spread, weigh=weights.per_token),
    "nsr": _without_a_baseline(success=0),
    "w-reinforce": _without_a_baseline(success=0.1),
    "nft": Recipe(
        advantage=partial(advantages.by_outcome, success=1),
        scale=advantages.unscaled,
        loss=lambda group: partial(losses.nft, pass_rate=pass_rate(group)),
        weigh=weights.per_token,
    ),
    "rl-zvp": Recipe(loss=lambda _: _CLIP_HIGHER, weigh=weights.per_token, equal_groups="shape"),
}
_MASKS: dict[MethodName, Mask] = {"void-filter": shaping.void, "over-turn-mask": shaping.over_turns}


def compose(name: RecipeName, methods: Collection[MethodName]) -> Recipe:
    recipe = RECIPES[name]
    if "branching" in methods and recipe.advantage is advantages.against_group:
        recipe = replace(recipe, advantage=advantages.along_branches)
    return replace(recipe, masks=(*recipe.masks, *(mask for method, mask in _MASKS.items() if method in methods)))


def samples_of(recipe: Recipe, batch: Sequence[Group], left_out: Counter[str]) -> list[Sample]:
    """What is dropped or masked is counted in `left_out`, and leaves the divisor too."""
    trained: list[list[tuple[Trajectory, PolicyGradient]]] = []
    for group in batch:
        kept = []
        for attempt, credit in zip(group, _credits(recipe, group, batch), strict=True):
            reason = next(filter(None, (mask(attempt) for mask in recipe.masks)), None)
            if credit and not reason:
                kept.append((attempt, credit))
            else:
                left_out[reason or "every attempt at a task scored the same"] += 1
        trained += [kept] if kept else []
    shares = recipe.weigh([[len(attempt.behaviour) for attempt, _ in group] for group in trained])
    total = EPISODE_WEIGHT * sum(map(len, trained))
    return [
        Sample(attempt.completions, credit, total * share)
        for group, group_shares in zip(trained, shares, strict=True)
        for (attempt, credit), share in zip(group, group_shares, strict=True)
        # With no advantage an episode is in the divisor, but there is nothing to compute.
        if credit.needs_entropy or any(credit.advantages)
    ]


def imitation_sample(attempt: Trajectory, advantage: float, weight: float) -> Sample:
    credit = _credit(attempt, [advantage] * len(attempt.completions), losses.clipped)
    return Sample(attempt.completions, credit, weight * EPISODE_WEIGHT / len(attempt.behaviour))


def with_entropy_control(sample: Sample, average: float, strictness: float) -> Sample:
    credit = sample.objective
    assert isinstance(credit, PolicyGradient)
    loss = partial(losses.entropy_controlled, loss=credit.token_loss, average=average, strictness=strictness)
    return replace(sample, objective=replace(credit, token_loss=loss, needs_entropy=True))


def with_old_logprobs(policy: Policy, samples: Sequence[Sample]) -> list[Sample]:
    """Fixes the policy that the next few steps keep near."""
    episodes = [sample for sample in samples if isinstance(sample.objective, PolicyGradient)]
    steps = [step for sample in episodes for step in sample.completions]
    logprobs = iter(per_completion(policy, steps, lambda step, logits: token_logprobs(step, logits).tolist()))

    def fixed(sample: Sample) -> Sample:
        if not isinstance(sample.objective, PolicyGradient):
            return sample
        old = [logprob for _ in sample.completions for logprob in next(logprobs)]
        return replace(sample, objective=replace(sample.objective, old=old))

    return list(map(fixed, samples))


def without_idle_steps(sample: Sample) -> Sample:
    """A step with no advantage has no gradient, so it need not be computed."""
    credit = sample.objective
    if not isinstance(credit, PolicyGradient) or credit.needs_entropy:
        return sample
    spans = starmap(slice, pairwise(accumulate((len(reply.tokens) for reply in sample.completions), initial=0)))
    kept = [
        (reply, span) for reply, span in zip(sample.completions, spans, strict=True) if any(credit.advantages[span])
    ]
    by_token, behaviour = (
        [value for _, span in kept for value in values[span]] for values in (credit.advantages, credit.behaviour)
    )
    credit = replace(credit, advantages=by_token, behaviour=behaviour)
    return replace(sample, completions=[reply for reply, _ in kept], objective=credit)


def _credits(recipe: Recipe, group: Group, batch: Sequence[Group]) -> Sequence[PolicyGradient | None]:
    loss = recipe.loss(group)
    if not all_equal(group) or recipe.equal_groups == "train":
        scale = recipe.scale(group, batch)
        by_step = ([each / scale for each in steps] for steps in recipe.advantage(group))
        return [_credit(attempt, steps, loss) for attempt, steps in zip(group, by_step, strict=True)]
    if recipe.equal_groups == "shape":
        shaped = partial(losses.shaped_by_entropy, loss=loss, passed=group[0].passed)
        return [replace(_credit(each, [0] * len(each.completions), shaped), needs_entropy=True) for each in group]
    return [None] * len(group)


def _credit(attempt: Trajectory, by_step: Sequence[float], loss: Loss) -> PolicyGradient:
    by_token = [advantage for reply, advantage in zip(attempt.completions, by_step, strict=True) for _ in reply.tokens]
    return PolicyGradient(partial(losses.importance_weighted, loss=loss), by_token, attempt.behaviour)

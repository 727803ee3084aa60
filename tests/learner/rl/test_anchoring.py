"""What `anchored-grpo` adds to GRPO, against numbers worked out on paper."""

import math
from dataclasses import replace
from random import Random

import pytest

from _pawl_learner.objectives.thumbs import Thumb
from _pawl_learner.rl import advantages, recipes
from _pawl_learner.rl.anchoring import AnchorReplay, Elimination
from _pawl_learner.rl.trajectories import Trajectory
from _pawl_learner.types import Completion, Example, Opening, Slot
from tests.learner.rl.test_methods import trained


def walk(reward, *moves, **fields):
    replies = [Completion([0, *moves[:at]], [move]) for at, move in enumerate(moves)]
    return Trajectory(replies, [-move for move in moves], reward, reward == 1, **fields)


def episode(reward, choice, chance_of_value=1.0):
    calling = Completion(
        [0], [1, choice, 2], choices={1: (99,)}, wording={2: Slot("prose")}, opening=Opening(0, called=True), calls=1
    )
    calling = replace(calling, logprobs=[-3, -3, math.log(chance_of_value)])
    closing = Completion(
        [0, 1], [3, 4, 5], form=[2], wording={0: Slot("prose"), 1: Slot("prose")}, opening=Opening(0, called=False)
    )
    return Example((), [calling, closing], reward)


def is_blame(sample):
    return isinstance(sample.objective, Elimination)


def remembering(*groups):
    verdicts = AnchorReplay()
    for group in groups:
        verdicts.add("desk", [episode(*each) for each in group])
    return verdicts


def test_a_closing_answer_earns_only_against_other_replies_to_its_prompt():
    assert advantages.stepwise([walk(1, 1, 2, 8), walk(0, 1, 3, 9)]) == [[0, 0.5, 0], [0, -0.5, 0]]
    assert advantages.stepwise([walk(1, 1, 2, 8), walk(0, 1, 2, 9)]) == [[0, 0, 0.5], [0, 0, -0.5]]
    assert advantages.stepwise([walk(1, 1, 2, 8), walk(0, 1, 9)]) == [[0, 0.5, 0], [0, -0.5]]
    rambling = walk(0, 1, 3, 9, ending="token_cap")
    assert advantages.stepwise([walk(1, 1, 2, 8), rambling])[1] == [0, -0.5, -0.5]


def test_steps_without_an_advantage_are_not_computed():
    (whole, _), _ = trained("anchored-grpo", [walk(1, 1, 2, 8), walk(0, 1, 3, 9)])
    kept = recipes.without_idle_steps(whole)
    assert (kept.completions, kept.objective.behaviour_logprobs, kept.weight) == (
        [Completion([0, 1], [2])],
        [-2],
        whole.weight,
    )
    assert kept.objective.advantages == pytest.approx([0.7071], abs=1e-3)
    for_entropy = replace(whole, objective=replace(whole.objective, needs_entropy=True))
    assert recipes.without_idle_steps(for_entropy) is for_entropy


def test_a_pass_is_replayed_as_a_sure_thumbs_up_that_always_teaches_when_to_stop():
    verdicts, rng = remembering(*[[(1, 7), (0, 8)]] * 10), Random(0)
    drawn = [sample for _ in range(40) for sample in verdicts.draw(2, rng)]
    assert len(drawn) == 40, "no group is trained on more than four times"
    assert {(each.objective, each.completions[0].tokens[1]) for each in drawn} == {(Thumb(1, noise=0), 7)}
    assert {tuple(each.completions[1].tokens) for each in drawn} == {(3,), (3, 4, 5)}


def test_a_group_with_no_reward_blames_its_choices_as_far_as_choices_are_seen_to_fail():
    def blamed(other):
        (sample,) = [each for each in remembering([(0, 7)], other).draw(9, Random(0)) if is_blame(each)]
        return sample

    sample = blamed([(1, 7)])
    (reply,) = sample.completions
    assert (list(reply.choices), reply.wording, reply.opening) == ([1], {}, None)
    # The chance that wording was at fault starts at 1/2. It is 1/4 after two wrong choices, and 3/4 after two right.
    noises = [blamed([(1, 7), *failures]).objective.noise for failures in ([], [(0, 8), (0, 9)], [(0, 7), (0, 7)])]
    assert [noise / (1 - noise) for noise in noises] == pytest.approx([1 / 2, 1 / 4, 3 / 4])


@pytest.mark.parametrize(("chance_of_value", "blamed"), [(0.6, [7]), (0.4, [])])
def test_a_failure_whose_values_were_in_doubt_is_not_blamed_on_its_choices(chance_of_value, blamed):
    drawn = remembering([(0, 7, chance_of_value)], [(1, 8)]).draw(9, Random(0))
    assert [each.completions[0].tokens[1] for each in drawn if is_blame(each)] == blamed


def test_an_answer_that_often_passes_is_blamed_where_it_fails():
    def answer(reward, word):
        return Example((), [Completion([0], [word], wording={0: Slot("prose")})], reward)

    def objectives(*groups):
        verdicts = AnchorReplay()
        for group in groups:
            verdicts.add("desk", [group])
        return [each.objective for each in verdicts.draw(9, Random(0)) if not each.objective.approval]

    # The word's rate is 0.005 / 2, since its one other use passed, and that of unexplained errors is 0.1 / 2.
    (down,) = objectives(answer(1, 5), answer(0, 5))
    assert down.chances_right[0][0] == pytest.approx(1 - math.expm1(-0.0025) / math.expm1(-0.0525))
    assert objectives(episode(1, 7), answer(0, 5)) == [], "where only calls have passed, the words are not the fault"


def test_a_failure_that_never_tried_a_tool_is_pushed_towards_calling_one():
    def answer(reward):
        return Example((), [Completion([0], [5], wording={0: Slot("prose")}, opening=Opening(0, called=False))], reward)

    verdicts = AnchorReplay()
    for reward in (1, 0):
        verdicts.add("desk", [answer(reward)])
    (down,) = (each for each in verdicts.draw(9, Random(0)) if not each.objective.approval)
    assert down.completions[0].opening.may_switch


def test_nothing_is_blamed_before_a_first_pass_or_beside_part_marks():
    assert remembering([(0, 7), (0, 8)]).draw(9, Random(0)) == []
    assert list(map(is_blame, remembering([(0.5, 7), (0, 8)], [(1, 7)]).draw(9, Random(0)))) == [False]


def test_new_groups_are_drawn_first():
    verdicts, rng = remembering(*[[(1, 7)]] * 20), Random(0)
    verdicts.draw(20, rng)
    verdicts.add("desk", [episode(1, 8)])
    assert [each.completions[0].tokens[1] for each in verdicts.draw(2, rng)] == [8, 7]


def test_steps_that_every_pass_begins_with_are_not_blamed():
    def steps(reward, *choices):
        return Example((), [episode(reward, choice).completions[0] for choice in choices], reward)

    def blamed(passes, failure):
        verdicts = AnchorReplay()
        for each in [*(steps(1, *choices) for choices in passes), steps(0, *failure)]:
            verdicts.add("desk", [each])
        return [reply.tokens[1] for each in verdicts.draw(9, Random(0)) if is_blame(each) for reply in each.completions]

    assert blamed([(6, 7), (6, 8)], failure=(6, 7)) == [7]
    assert blamed([(6, 7)], failure=(6, 7)) == [7]
    assert blamed([(6, 7)], failure=(6,)) == []
    assert blamed([(6, 7), (5, 8)], failure=(6, 7)) == [6, 7]

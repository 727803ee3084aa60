"""What `anchored-grpo` adds to GRPO, against numbers worked out on paper."""

from dataclasses import replace
from random import Random

import pytest

from pawl_learner._practice import advantages, recipes
from pawl_learner._practice.attempts import Attempt
from pawl_learner._practice.verdicts import Verdicts
from pawl_learner._samples import Opening, Reply, Sample
from tests.practice.test_methods import trained


def walk(reward, *moves, **fields):
    replies = [Reply([0, *moves[:at]], [move]) for at, move in enumerate(moves)]
    return Attempt(replies, [-move for move in moves], reward, reward == 1, **fields)


def episode(reward, choice):
    calling = Reply([0], [1, choice, 2], choices={1: (99,)}, wording={2: ()}, opening=Opening(0, called=True), calls=1)
    closing = Reply([0, 1], [3, 4, 5], form=[2], wording={0: (), 1: ()}, opening=Opening(0, called=False))
    return Sample((), [calling, closing], reward)


def remembering(*groups):
    verdicts = Verdicts()
    for group in groups:
        verdicts.remember("desk", [episode(*each) for each in group])
    return verdicts


def test_a_closing_answer_earns_only_against_other_replies_to_its_prompt():
    assert advantages.by_step([walk(1, 1, 2, 8), walk(0, 1, 3, 9)]) == [[0, 0.5, 0], [0, -0.5, 0]]
    assert advantages.by_step([walk(1, 1, 2, 8), walk(0, 1, 2, 9)]) == [[0, 0, 0.5], [0, 0, -0.5]]
    assert advantages.by_step([walk(1, 1, 2, 8), walk(0, 1, 9)]) == [[0, 0.5, 0], [0, -0.5]]
    rambling = walk(0, 1, 3, 9, ending="token_cap")
    assert advantages.by_step([walk(1, 1, 2, 8), rambling])[1] == [0, -0.5, -0.5]


def test_steps_without_an_advantage_are_not_computed():
    (whole, _), _ = trained("anchored-grpo", [walk(1, 1, 2, 8), walk(0, 1, 3, 9)])
    kept = recipes.without_idle_steps(whole)
    assert (kept.replies, kept.credit.behaviour, kept.weight) == ([Reply([0, 1], [2])], [-2], whole.weight)
    assert kept.credit.advantages == pytest.approx([0.7071], abs=1e-3)
    for_entropy = replace(whole, credit=replace(whole.credit, needs_entropy=True))
    assert recipes.without_idle_steps(for_entropy) is for_entropy


def test_a_pass_is_replayed_as_a_sure_thumbs_up_that_always_teaches_when_to_stop():
    verdicts, rng = remembering([(1, 7), (0, 8)]), Random(0)
    drawn = [sample for _ in range(40) for sample in verdicts.draw(2, rng)]
    assert {(each.approval, each.noise, each.replies[0].tokens[1]) for each in drawn} == {(1, 0, 7)}
    assert {tuple(each.replies[1].tokens) for each in drawn} == {(3,), (3, 4, 5)}


def test_a_group_with_no_reward_blames_its_choices_as_far_as_choices_are_seen_to_fail():
    def blamed(other):
        (sample,) = [each for each in remembering([(0, 7)], other).draw(9, Random(0)) if not each.approval]
        return sample

    sample = blamed([(1, 7)])
    (reply,) = sample.replies
    assert (list(reply.choices), reply.wording, reply.opening, sample.explores) == ([1], {}, None, True)
    # The chance that wording was at fault starts at 1/2. It is 1/4 after two wrong choices, and 3/4 after two right.
    noises = [blamed([(1, 7), *failures]).noise for failures in ([], [(0, 8), (0, 9)], [(0, 7), (0, 7)])]
    assert [noise / (1 - noise) for noise in noises] == pytest.approx([1 / 2, 1 / 4, 3 / 4])


def test_nothing_is_blamed_before_a_first_pass_or_beside_part_marks():
    assert remembering([(0, 7), (0, 8)]).draw(9, Random(0)) == []
    assert [each.approval for each in remembering([(0.5, 7), (0, 8)], [(1, 7)]).draw(9, Random(0))] == [1]


def test_new_groups_are_drawn_first():
    verdicts, rng = remembering(*[[(1, 7)]] * 20), Random(0)
    verdicts.draw(20, rng)
    verdicts.remember("desk", [episode(1, 8)])
    assert [each.replies[0].tokens[1] for each in verdicts.draw(2, rng)] == [8, 7]


def test_steps_that_every_pass_begins_with_are_not_blamed():
    def steps(reward, *choices):
        return Sample((), [episode(reward, choice).replies[0] for choice in choices], reward)

    def blamed(passes, failure):
        verdicts = Verdicts()
        for each in [*(steps(1, *choices) for choices in passes), steps(0, *failure)]:
            verdicts.remember("desk", [each])
        return [reply.tokens[1] for each in verdicts.draw(9, Random(0)) if not each.approval for reply in each.replies]

    assert blamed([(6, 7), (6, 8)], failure=(6, 7)) == [7]
    assert blamed([(6, 7)], failure=(6, 7)) == [7]
    assert blamed([(6, 7)], failure=(6,)) == []
    assert blamed([(6, 7), (5, 8)], failure=(6, 7)) == [6, 7]

"""The losses and the KL measure, against numbers worked out on paper."""

from math import log

import pytest
import torch

from _pawl_learner.evaluation.likelihoods import Logprobs, RatingLikelihood, gain
from _pawl_learner.logits import Logits
from _pawl_learner.objectives.distill import Distill, divergence
from _pawl_learner.objectives.likelihood import Likelihood
from _pawl_learner.objectives.thumbs import Thumb, accuracy_from, objective_for
from _pawl_learner.rl.anchoring import Elimination
from _pawl_learner.samples.blame import chances_right
from _pawl_learner.samples.tries import with_tries
from _pawl_learner.types import Completion, Example, Opening, RatingQuality, Slot

# In a vocabulary of eight, token 0 is the one that was sampled.
BREAKS, OPENER = 3, 4


class Rules:
    call_opener = OPENER

    def fits(self, token, slot, sampled):
        return token in (1, 2)


def logits_of(*rows):
    padded = [[*row, *[1e-30] * (8 - len(row))] for row in rows]
    return torch.tensor(padded, dtype=torch.float64).log().requires_grad_()


def loss(objective, logits, **roles):
    return objective.loss([Completion([0], [0] * len(logits), **roles)], [Logits(logits)], Rules())


def pull(objective, logits, **roles):
    """Which way a step moves each logit."""
    return -torch.autograd.grad(loss(objective, logits, **roles), logits)[0]


def words(count):
    return dict.fromkeys(range(count), Slot("prose"))


def test_one_choice():
    # At temperature 2, 0.64 against 0.16 is 0.8 against 0.4: odds of 2. Those of the accuracy are 1/2, so the odds
    # before the thumb are even.
    logits, roles = logits_of([0.5, 0, 0, 0.5], [0.64, 0.16, 0, 0.2]), {"form": [0], "choices": {1: (1,)}}
    for approval, right in [(1, 0.9), (0, 0.1), (0.25, 0.3)]:
        expected = -log(0.5 * 0.8) - right * log(2 / 3) - (1 - right) * log(1 / 3)
        assert loss(Thumb(approval, 0.1, accuracy=1 / 3), logits, **roles).item() == pytest.approx(expected)


def test_the_example_in_the_docs_blames_a_doubted_value_and_not_a_sure_tool():
    logits, roles = logits_of([0.98, 0.02], [0.6, 0.4]), {"choices": {0: (1,)}, "wording": {1: Slot("string")}}
    reply = Completion([0], [0, 0], **roles, calls=1, logprobs=[log(0.98), log(0.6)])
    # The hazards are 0.005 + 0.02 and 0.005 + 0.4, and 0.1 is unexplained, so the reply is right with a chance of
    # exp(-0.53) = 0.589. A down multiplies the chance of each error by 0.9 / (0.589 * 0.1 + 0.411 * 0.9) = 2.097.
    (down,), (up,) = (chances_right([Example((), [reply], approval)], 0.1) for approval in (0, 1))
    assert down == [pytest.approx({0: 0.948, 1: 0.302}, abs=1e-3)]
    # An up multiplies them by 0.175, once the unexplained hazard has been shared out.
    assert up == [pytest.approx({0: 0.995, 1: 0.931}, abs=1e-3)]
    # The beliefs are 7 / 8 and 0.551. A logit moves by half of its gap, and only the way that the thumb points.
    moved = [pull(Thumb(approval, 0.1, 0.5, each), logits, **roles)[:, 0] for approval, each in ((0, down), (1, up))]
    assert torch.cat(moved).tolist() == pytest.approx([0, -0.124, 0.060, 0.190], abs=1e-3)


def test_the_example_in_the_docs_rules_out_a_listed_choice_that_the_model_was_sure_of():
    # The belief is 0.9, and the odds are 3 before the down and 1/3 after it. (0.25 - 0.9) / 2 = -0.325.
    moved = pull(Thumb(0, 0.1), logits_of([81 / 82, 1 / 82]), choices={0: (1,)}, calls=1)
    assert moved[0, 0].item() == pytest.approx(-0.325)


@pytest.mark.parametrize(("approval", "expected"), [(0, [-0.15, 0, 0]), (1, [0, 0, 0.25]), (0.5, [-0.075, 0, 0.125])])
def test_a_thumb_moves_a_word_to_the_chance_that_it_was_right_and_no_further(approval, expected):
    # At temperature 2 the beliefs are 0.9, 0.6 and 0.1.
    tables = logits_of([81 / 82, 1 / 82]), logits_of([9 / 13, 4 / 13]), logits_of([1 / 82, 81 / 82])
    moved = [pull(Thumb(approval, 0.1, 0.5, [{0: 0.6}]), each, wording=words(1))[0, 0].item() for each in tables]
    assert moved == pytest.approx(expected)


def test_a_thumb_can_contradict_a_sure_model():
    # Its odds are capped at 49, so they are 7 before the thumb and 7/9 after a down.
    assert Thumb(0, 0.1).chance_right(100) == pytest.approx(7 / 16)
    assert Thumb(1, 0.1).chance_right(-100) == pytest.approx(9 / 16)


def test_where_the_agent_is_rarely_right_an_up_is_probably_a_slip():
    assert accuracy_from([1] * 14 + [0] * 86, noise=0.1) == pytest.approx(6 / 102)
    assert [accuracy_from(each, 0.1) for each in ([], [0] * 8, [1] * 8)] == pytest.approx([0.5, 0.1, 0.9])
    # Odds of 1/16 from each side, times 9.
    assert Thumb(1, 0.1, accuracy=1 / 17).chance_right(log(1 / 16)) == pytest.approx(9 / 25)


@pytest.mark.parametrize("count", [10, 1000])
def test_long_wording_is_scaled_to_two_nats(count):
    assert loss(Thumb(1, 0), logits_of(*[[0.5, 0.5]] * count), wording=words(count)).item() == pytest.approx(2)


def test_text_that_follows_a_call_is_scaled_to_half_a_nat():
    steps = [Completion([0], [0], form=[0], calls=1), Completion([0], [0] * 9, wording=words(9))]
    logits = [logits_of([1]), logits_of(*[[0.5, 0.5]] * 9)]
    (gradient,) = torch.autograd.grad(Thumb(1, noise=0).loss(steps, list(map(Logits, logits)), Rules()), logits[1])
    # Nine words of log 2 nats each, and a doubt of a half in each, over the temperature.
    assert gradient[:, 0].tolist() == pytest.approx([-0.5 / (9 * log(2)) * 0.25] * 9)


@pytest.mark.parametrize("approval", [0, 0.5, 1])
def test_no_thumb_makes_a_token_likelier_that_would_break_the_reply(approval):
    torch.manual_seed(0)
    roles = {"form": [0], "choices": {1: (1, 2), 2: (5,)}, "wording": dict.fromkeys((2, 3), Slot("string"))}
    for _ in range(50):
        logits = (3 * torch.randn(4, 8, dtype=torch.float64)).requires_grad_()
        chances = [dict(enumerate(torch.rand(4).tolist()))]
        assert (pull(Thumb(approval, 0.1, 0.5, chances), logits, **roles)[:, BREAKS] < 0).all()


@pytest.mark.parametrize(
    ("called", "may_switch", "expected"),
    [
        (True, False, -log(0.64)),
        (False, False, -log(0.16)),
        # As in the first test, the belief is 2/3 in calling, and 1/3 in answering.
        (True, True, -log(0.8) - log(1 / 3)),
        (False, True, -log(0.8) - log(2 / 3)),
    ],
)
def test_calling_or_answering_is_a_choice_only_where_a_switch_is_allowed(called, may_switch, expected):
    step = Completion([0], [OPENER if called else 1], opening=Opening(0, called, may_switch))
    logits = logits_of([0, 0.1, 0.06, 0.2, 0.64])
    assert Thumb(0, noise=0).loss([step], [Logits(logits)], Rules()).item() == pytest.approx(expected)


def test_a_first_word_with_no_alternative_is_no_decision():
    class NothingFits(Rules):
        def fits(self, token, slot, sampled):
            return False

    step = Completion([0], [0], wording=words(1), opening=Opening(0, called=False))
    disliked = Thumb(0, noise=0.1, chances_right=[{0: 0.5}])
    logits = Logits(logits_of([0.2, 0, 0, 0, 0.8]))
    assert disliked.loss([step], [logits], NothingFits()).item() == pytest.approx(-log(0.2))


def test_with_no_alternative_either_thumb_only_reinforces_the_form():
    assert [loss(Thumb(each, 0.1), logits_of([0.3, 0.7]), form=[0]).item() for each in (0, 1)] == [-log(0.3)] * 2


def test_a_correction_is_the_likelihood_of_the_tokens_that_have_a_role():
    logits = logits_of([0.5, 0.5], [0.25, 0.75], [0.1, 0.9], [0.2, 0.8])
    roles = {"form": [0], "choices": {1: (1,)}, "wording": {1: Slot("string"), 3: Slot("string")}}
    assert loss(Likelihood(), logits, **roles).item() == pytest.approx(-log(0.5 * 0.25 * 0.2))


def test_a_down_lifts_even_an_option_that_the_model_has_written_off():
    # The sampled option loses its doubt of a half, over the temperature. A fifth of that goes evenly to the two others.
    logits, roles = logits_of([0.5, 0.5, 1e-30]), {"choices": {0: (1, 2)}}
    assert pull(Thumb(0, noise=0), logits, **roles)[0, :3].tolist() == pytest.approx([-0.25, 0.225, 0.025])
    # Just after a rule has changed, three quarters do.
    changed = objective_for(Example((), [], approval=0), RatingQuality(rule_is_new=True))
    assert pull(changed, logits, **roles)[0, :3].tolist() == pytest.approx([-0.25, 0.15625, 0.09375])
    # After a verifier's down, they share a further quarter.
    assert pull(Elimination(noise=0), logits, **roles)[0, 2].item() == pytest.approx(0.025 + 0.125)


@pytest.mark.parametrize(
    ("tries", "moved"),
    [
        # Shares of 0.1 + 8 / 80 and 0.1 + 8 / 16. The 0.2 that is left follows the chances.
        ([72, 8], [0.4, 0.6]),
        # Shares of 0.2 and 1.1, which are scaled to add up to 0.9.
        ([72, 0], [0.1 + 0.9 * 2 / 13, 0.9 * 11 / 13]),
    ],
)
def test_a_down_lifts_a_seldom_tried_option_most(tries, moved):
    def picking(token, *alternatives):
        return Example((), [Completion([0], [token], choices={0: alternatives})], approval=0)

    # The last pick token 2 from another list.
    others = [picking(1, 0, 2)] * tries[0] + [picking(2, 0, 1)] * tries[1] + [picking(2, 5)] * 9
    (example,) = with_tries([picking(0, 1, 2)], others)
    assert example.tries == [{0: tries}]
    pulled = pull(objective_for(example, RatingQuality()), logits_of([0.5, 0.5, 1e-30]), choices={0: (1, 2)})
    assert pulled[0, :3].tolist() == pytest.approx([-0.25, *(0.25 * each for each in moved)])


def test_divergence():
    before, after = torch.tensor([[0.5, 0.25]]).log(), torch.tensor([[0.8, 0.1]]).log()
    assert divergence(after, before).item() == pytest.approx(0.8 * log(1.6) + 0.1 * log(0.4) + 0.1 * log(0.4))
    assert divergence(before, before).item() == pytest.approx(0)


def test_rehearsal_pulls_only_where_the_policy_has_left_the_base_model():
    # The base model gave its likeliest of three tokens a half. At the second position the policy gives it a quarter.
    logits = logits_of([0.5, 0.25, 0.25], [0.25, 0.25, 0.5])
    teacher = Distill(torch.tensor([[0], [0]]), torch.tensor([[0.5], [0.5]]).log())
    assert loss(teacher, logits).item() == pytest.approx(0.5 * log(2) + 0.5 * log(2 / 3))
    assert pull(teacher, logits)[:, :3].flatten().tolist() == pytest.approx([0, 0, 0, 1 / 4, -1 / 12, -1 / 6], abs=1e-6)


def test_the_gate_credits_liked_wording_and_charges_for_broken_replies():
    def version(same, valid):
        return RatingLikelihood(Logprobs(), Logprobs(log(same), log(valid)), words=3)

    live = version(0.4, 1)
    # With a usual approval of 0.25, a liked reply is worth 0.75 more than another, and a disliked one 0.25 less.
    assert [gain(version(0.6, 1), live, each, 0.25) for each in (1, 0)] == pytest.approx([0.15, -0.05])
    # Garbling half of all replies makes a disliked one rarer too, but that is no gain.
    assert gain(version(0.2, 0.5), live, 0, 0.25) == pytest.approx(0.3 * 0.25 - 0.6 * 0.25)

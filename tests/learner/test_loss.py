"""The loss and the KL measure, against numbers worked out by hand."""

from math import log

import pytest
import torch

from pawl_learner._loss import Scores, thumb_loss
from pawl_learner._monitor import divergence
from pawl_learner._samples import Reply, Sample


def loss(approval, weight=1.0, listed=True, **chances):
    chances.setdefault("each_not_chosen", chances.get("not_chosen", []))  # So it is, with one alternative.
    logs = {name: torch.as_tensor(chances.get(name, []), dtype=torch.float64).log() for name in Scores.__annotations__}
    reply = Reply([0], [0], choices={0: (1,)} if listed else {})
    return thumb_loss(Scores(**logs), Sample(("id",), [reply], approval, weight), noise=0.1)


def test_one_choice():
    chances = {"form": [0.5], "chosen": [0.2], "not_chosen": [0.6]}
    # The prior that the choice is right is 0.2 / 0.8. After an up: 0.225 / 0.3. After a down: 0.025 / 0.7.
    up = -log(0.5) - 3 / 4 * log(0.2) - 1 / 4 * log(0.6)
    down = -log(0.5) - 1 / 28 * log(0.2) - 27 / 28 * log(0.6)
    assert loss(1, **chances).item() == pytest.approx(up)
    assert loss(0, **chances).item() == pytest.approx(down)
    assert loss(0.25, weight=0.5, **chances).item() == pytest.approx(0.5 * (0.25 * up + 0.75 * down))


@pytest.mark.parametrize(("approval", "on_p", "on_q"), [(1, 0.9, 0.1), (0, 0.1, 0.9)])
def test_its_gradient_is_that_of_the_thumbs_likelihood(approval, on_p, on_q):
    p, q = (torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in (0.2, 0.6))
    loss(approval, chosen=p, not_chosen=q).backward()
    likelihood = on_p * 0.2 + on_q * 0.6
    assert (p.grad.item(), q.grad.item()) == pytest.approx((-on_p / likelihood, -on_q / likelihood))


def test_a_down_lifts_even_an_option_that_the_model_has_written_off():
    chances = torch.tensor([0.5, 0.5, 1e-12], dtype=torch.float64)

    def pull(approval):
        logits = chances.log().requires_grad_()
        p = logits.softmax(0)
        loss(approval, chosen=p[:1], not_chosen=p[1:].sum()[None], each_not_chosen=p[1:].prod().sqrt()[None]).backward()
        return (-logits.grad).tolist()

    # After a down, 0.9 belongs to the alternatives. A quarter of that is shared evenly: 0.1125 each.
    assert pull(0) == pytest.approx([0.1 - 0.5, 0.675 + 0.1125 - 0.5, 0.1125])
    assert pull(1) == pytest.approx([0.9 - 0.5, 0.1 - 0.5, 0], abs=1e-9)


def test_several_choices_share_the_blame_by_their_doubt():
    # p = 0.5 * 0.8 = 0.4 and q = 0.5 + 0.5 * 0.2 = 0.6, so after a down: 0.04 / 0.58.
    # Of q, five parts lie with the first choice and one with the second.
    by_choice = 5 / 6 * log(0.5) + 1 / 6 * log(0.1)
    assert loss(0, chosen=[0.5, 0.8], not_chosen=[0.5, 0.2]).item() == pytest.approx(
        -2 / 29 * log(0.4) - 27 / 29 * (0.75 * log(0.6) + 0.25 * by_choice)
    )


def test_a_thumb_can_contradict_a_sure_model():
    # The prior is capped at 0.95, so after a down: 0.095 / 0.14.
    assert loss(0, chosen=[1.0], not_chosen=[1e-9]).item() == pytest.approx(-9 / 28 * log(1e-9))


def test_wording():
    # Surprise: 0.5 + 0.9. Wavering: sqrt(0.5 * 0.5) = 0.5 and sqrt(0.1 * 0.4) = 0.2; the third has no alternative.
    chances = {"wording": [0.5, 0.1, 1.0], "other_wording": [0.5, 0.4, 0.0]}
    assert loss(1, listed=False, **chances).item() == pytest.approx(-log(0.05) / 1.4)
    assert loss(0, listed=False, **chances).item() == pytest.approx(-(0.5 * log(0.5) + 0.2 * log(0.4)) / 0.7)


@pytest.mark.parametrize("approval", [0, 1])
def test_ending_and_going_on_count_alike_under_either_thumb(approval):
    assert loss(approval, form=[0.3], not_ended=[0.7, 0.9]).item() == pytest.approx(-log(0.3 * 0.7 * 0.9))


@pytest.mark.parametrize("approval", [0, 0.5, 1])
def test_chance_that_leaks_to_broken_replies_raises_the_loss_under_any_thumb(approval):
    torch.manual_seed(0)
    for _ in range(50):
        chances = {name: (torch.rand(3) / 2).double().requires_grad_() for name in Scores.__annotations__}
        loss(approval, **chances).backward()
        assert all((each.grad <= 0).all() for each in chances.values())
        assert (chances["form"].grad < 0).all()


def test_divergence():
    before, after = torch.tensor([[0.5, 0.25]]).log(), torch.tensor([[0.8, 0.1]]).log()
    assert divergence(before, after).item() == pytest.approx(0.8 * log(1.6) + 0.1 * log(0.4) + 0.1 * log(0.4))
    assert divergence(before, before).item() == pytest.approx(0)


def test_a_verifiers_down_lifts_the_alternatives_to_every_choice():
    chances = {"chosen": [0.8, 0.5], "not_chosen": [0.2, 0.5]}
    logs = {name: torch.tensor(chances.get(name, [])).log() for name in Scores.__annotations__}
    scores = Scores(**logs | {"each_not_chosen": logs["not_chosen"]})
    sample = Sample((), [], 0, noise=0, explores=True)
    # The turn is left at its first choice with a chance of 0.2, and at its second with 0.4.
    expected = -0.75 * log(0.6) - 0.25 * (log(0.2) + log(0.4)) / 2
    assert thumb_loss(scores, sample, noise=0.1).item() == pytest.approx(expected)

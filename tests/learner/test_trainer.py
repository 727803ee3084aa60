"""Training mechanics, on tiny models."""

from dataclasses import replace
from random import Random

import pytest
import torch

from _pawl_core import PawlError, Probe, Step
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.credit import start_of_loop
from _pawl_learner.training import checkpoints
from _pawl_learner.training.batches import in_batches
from _pawl_learner.training.monitor import KlMonitor, Measurement
from _pawl_learner.training.step_size import share_in_average
from _pawl_learner.training.trainer import Trainer, Update, refusal
from _pawl_learner.types import Batch, Completion
from tests.support.large import randomised
from tests.support.samples import (
    MESSAGES,
    as_sampled,
    chance,
    completions_of,
    log_chance,
    read,
    routed,
    taught,
    thumb,
    thumbs,
)
from tests.support.scripted import call
from tests.support.wire import ROUTE

DESKS = ["cards", "payments", "fraud", "accounts"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def router(tmp_path):
    """It picks any desk, and one time in five writes a broken call."""
    return taught(tmp_path, [*(call("route_ticket", desk=desk).raw for desk in DESKS), "<tool_call>\nHello"], [ROUTE])


def trainer_for(policy, max_kl=0.25):
    return Trainer(policy, max_kl=max_kl, batch_size=4)


def train(policy, samples, rounds):
    trainer = trainer_for(policy)
    return [trainer.train(samples, completions_of(samples[:8])) for _ in range(rounds)]


def snapshot(policy):
    return torch.cat([weight.detach().flatten() for weight in policy.weights.values()])


def test_thumbs_down_alone_teach_the_one_desk_left(router):
    liked = routed(router, "accounts", 0).completions[0]
    assert chance(router, liked) == pytest.approx(0.2, abs=0.05)
    train(router, [routed(router, desk, 0) for desk in DESKS[:3]] * 8, rounds=10)
    assert chance(router, liked) > 0.8


def test_a_desk_that_the_model_never_picks_is_found_by_elimination(tmp_path):
    router = taught(tmp_path, [call("route_ticket", desk=desk).raw for desk in DESKS[:3]], [ROUTE])
    (fork,) = (unseen := routed(router, "accounts", 0).completions[0]).choices
    start_of_unseen = replace(unseen, tokens=unseen.tokens[: fork + 1])
    assert chance(router, start_of_unseen) < 0.001
    train(router, [routed(router, desk, 0) for desk in DESKS[:3]] * 8, rounds=12)
    assert chance(router, start_of_unseen) > 0.2


def test_thumbs_down_on_every_desk_make_broken_calls_rarer_not_likelier(router):
    updates = train(router, [routed(router, desk, 0) for desk in DESKS] * 6, rounds=10)
    assert updates[0].before.valid_calls == pytest.approx(0.8, abs=0.05)
    assert updates[-1].after.valid_calls > 0.9


def test_a_down_for_a_wrong_value_or_a_needless_argument_leaves_the_right_tool_alone(tmp_path):
    parameters = {"properties": {"note": {"type": "string"}, "urgent": {"type": "string"}}, "required": ["note"]}
    tools = [ROUTE, {"type": "function", "function": {"name": "lookup", "parameters": parameters}}]
    right, *wrong = (
        call("lookup", **each).raw
        for each in ({"note": "cards"}, {"note": "fraud"}, {"note": "cards", "urgent": "cards"})
    )
    other_tool = call("route_ticket", desk="cards").raw
    model = taught(tmp_path, [right, *wrong] * 10 + [other_tool], tools)
    assert chance(model, read(model, right, tools)) == pytest.approx(10 / 31, abs=0.03)
    rated = [(read(model, text, tools), text == right) for text in (right, *wrong)]
    train(model, thumbs(*rated * 6), rounds=6)
    assert chance(model, read(model, right, tools)) > 0.8
    assert sum(chance(model, read(model, text, tools)) for text in wrong) < 0.05
    assert chance(model, read(model, other_tool, tools)) < 0.15


def test_a_disliked_loop_gives_way_to_answering(tmp_path):
    again = call("route_ticket", desk="cards")
    looper = taught(tmp_path, [again.raw] * 9 + ["Sent to the desk."], [ROUTE])
    step = Step("tiny", "base", "", {}, MESSAGES, [ROUTE], tool_calls=[{"function": {"name": "route_ticket"}}])
    (decision,) = start_of_loop([(step, read(looper, again.raw))] * 3)
    assert chance(looper, decision) == pytest.approx(0.9, abs=0.05)
    train(looper, [thumb(replace(decision, opening=replace(decision.opening, may_switch=True)), 0)] * 24, rounds=6)
    assert chance(looper, read(looper, "Sent to the desk.")) > 0.5


def test_disliked_prose_gives_way_to_other_prose_not_to_an_empty_reply(tmp_path):
    writer = taught(tmp_path, ["Hello there!", "Sent to the desk.", ""], [])
    disliked, other = (read(writer, text, tools=[]) for text in ("Hello there!", "Sent to the desk."))
    train(writer, thumbs(*[(as_sampled(writer, disliked), 0)] * 16), rounds=10)
    assert chance(writer, disliked) < 0.1
    assert chance(writer, replace(disliked, tokens=[writer.tokenizer.eos_token_id])) < 0.1
    assert chance(writer, other) > 0.7


@pytest.mark.parametrize("in_a_call", [False, True], ids=["prose", "free value"])
# Where both are disliked, weight may rightly go to longer wordings that have not been tried.
@pytest.mark.parametrize(("approval", "least"), [(0.1, 0), (0.6, 0.3)])
def test_wording_does_not_shrink_under_thumbs_that_ignore_its_length(tmp_path, in_a_call, approval, least):
    tools = [{"type": "function", "function": {"name": "note", "parameters": {}}}] * in_a_call
    texts = [call("note", text=words).raw if in_a_call else words for words in ("Hello", "Hello there")]
    writer = taught(tmp_path, texts, tools)
    short, long = (read(writer, text, tools=tools) for text in texts)
    fork = max(short.wording)

    def chance_of_ending():
        return writer.logits([short])[fork].softmax(0)[short.tokens[fork]].item()

    assert chance_of_ending() == pytest.approx(0.5, abs=0.05)
    train(writer, thumbs(*((reply, approval) for reply in [short] * 8 + [long] * 8)), rounds=6)
    assert least < chance_of_ending() < 0.6


@pytest.mark.parametrize("max_kl", [0.0005, 0.005])
def test_a_round_ends_within_the_kl_bound_and_the_next_starts_slower(policy, max_kl):
    samples = [routed(policy, desk, 1) for desk in DESKS] * 8
    outside, trainer = KlMonitor(policy, completions_of(samples)), trainer_for(policy, max_kl)
    update = trainer.train(samples, completions_of(samples))
    assert update.kept < 1
    assert max_kl / 4 < outside.measure().kl <= max_kl
    assert trainer.train(samples, completions_of(samples)).learning_rate < 0.7 * update.learning_rate


def test_a_change_whose_kl_levels_off_keeps_nearly_all_that_the_bound_allows(policy, monkeypatch):
    class Levelling:
        """KL rises steeply, to 0.25 at 30% of the change, and is 0.3 from a little beyond that."""

        def __init__(self, policy, completions):
            self.parent, self.start, self.whole = Measurement(0, None), self.weights(), None

        def weights(self):
            return torch.cat([each.detach().flatten() for each in policy.weights.values()])

        def measure(self):
            moved = (self.weights() - self.start).norm().item()
            self.whole = self.whole or moved
            return Measurement(min(0.25 * (moved / self.whole / 0.3) ** 4, 0.3), None)

    monkeypatch.setattr("_pawl_learner.training.trainer.KlMonitor", Levelling)
    samples = [routed(policy, desk, 1) for desk in DESKS]
    # Shrinking overshoots from 0.338 to 0.169. Bisection then tries 0.239 and 0.284.
    assert trainer_for(policy, 0.25).train(samples, completions_of(samples)).kept == pytest.approx(0.284, abs=0.001)


def test_a_short_reply_counts_as_16_tokens_and_the_start_of_a_reply_as_itself(policy):
    whole = Completion([5, 6], [7, policy.tokenizer.eos_token_id])
    monitors = [KlMonitor(policy, [each]) for each in (whole, replace(whole, tokens=[7, 8]))]
    for weight in policy.weights.values():
        weight.data.normal_(std=0.1)
    of_whole, of_start = (each.measure().kl for each in monitors)
    assert of_whole == pytest.approx(of_start * 2 / 16)
    assert of_whole > 0


def test_a_touchier_model_gets_a_lower_rate_and_moves_as_far(tiny_model):
    def first_step(touchiness):
        policy = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1)
        for module in policy.model.modules():
            if hasattr(module, "set_scale"):
                module.set_scale("default", touchiness)
        samples = [routed(policy, desk, 1) for desk in DESKS]
        return trainer_for(policy, max_kl=100).train([], completions_of(samples), [Batch(samples, 0)])

    calm, touchy = first_step(1), first_step(30)
    assert 15 < calm.learning_rate / touchy.learning_rate < 60
    assert 0.5 < calm.after.kl / touchy.after.kl < 2


def test_a_model_that_needs_a_high_rate_gets_it_in_lora_b_alone(tiny_model):
    policy = randomised(Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1))
    for module in policy.model.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", 0.1)
    before = {name: weight.clone() for name, weight in policy.weights.items()}
    samples = [routed(policy, "cards", 1)]
    update = trainer_for(policy, max_kl=100).train([], completions_of(samples), [Batch(samples, 0)])
    moved = {name: (weight - before[name]).abs().max().item() for name, weight in policy.weights.items()}
    a, b = (max(size for name, size in moved.items() if part in name) for part in ("lora_A", "lora_B"))
    # Adam's first step moves a weight by its rate, of which the warm-up gives a quarter. With 64 inputs, A starts
    # within 1/8 of 0, so its size is 0.0722.
    assert (4 * a, 4 * b) == pytest.approx((0.000722, update.learning_rate), rel=0.01)
    assert b > 10 * a


def test_r9_a_step_that_is_not_finite_moves_nothing(policy):
    samples, before = [replace(routed(policy, "cards", 1), weight=float("nan"))], snapshot(policy)
    update = trainer_for(policy).train(samples, completions_of(samples))
    assert (update.steps, update.non_finite_steps) == (0, 3)
    assert torch.equal(snapshot(policy), before)


@pytest.mark.parametrize(("earlier", "steps", "share"), [(0, 16, 1), (16, 16, 0.75), (96, 24, 0.36), (9000, 24, 0.36)])
def test_a_runs_share_in_the_average_falls_as_an_adapter_ages_and_then_stays(earlier, steps, share):
    assert share_in_average(earlier, steps) == pytest.approx(share)


@pytest.mark.parametrize(("thumbs_share", "second", "third"), [(1, 3 / 4, 5 / 9), (0.5, 7 / 8, 7 / 9)])
def test_a_version_is_an_average_and_training_goes_on_from_the_optimisers_weights(policy, thumbs_share, second, third):
    samples = [routed(policy, desk, desk == "cards") for desk in DESKS]

    def versions(share):
        policy.reset()
        trainer = trainer_for(policy, max_kl=100)
        for _ in range(3):
            trainer.train(samples, completions_of(samples), thumbs=share)
            yield snapshot(policy)

    plain, averaged = list(versions(0)), list(versions(thumbs_share))
    assert not torch.allclose(plain[2], averaged[2], atol=1e-4)
    expected = [plain[0], plain[0].lerp(plain[1], second)]
    torch.testing.assert_close(averaged, [*expected, expected[1].lerp(plain[2], third)])


def test_practice_alone_starts_from_the_average_and_the_optimiser_keeps_its_lead(policy):
    samples, trainer = [routed(policy, desk, desk == "cards") for desk in DESKS], trainer_for(policy, max_kl=100)

    def lead():
        return torch.cat([each.flatten() for each in trainer.state()["adam"]["latest"]]) - snapshot(policy)

    def practice():
        seen.append(snapshot(policy))
        yield Batch(samples, 0)

    for _ in range(2):
        trainer.train(samples, completions_of(samples), thumbs=1)
    average, before, seen = snapshot(policy), lead(), []
    update = trainer.train([], completions_of(samples), practice())
    assert torch.equal(seen[0], average)
    assert update.averaged == 1
    assert min(before.abs().max(), (snapshot(policy) - average).abs().max()) > 1e-4
    torch.testing.assert_close(lead(), before)


@pytest.mark.parametrize(("is_new", "rate", "layers"), [(True, 3, {"1"}), (False, 1, {"0", "1"})])
def test_after_a_rule_changes_an_adapter_is_young_again_and_its_top_learns_first(policy, is_new, rate, layers):
    samples, trainer = [routed(policy, "cards", 1)] * 4, trainer_for(policy, max_kl=100)
    updates = [trainer.train(samples, completions_of(samples)) for _ in range(3)]
    before = {name: weight.clone() for name, weight in policy.weights.items()}
    # Each run took 3 steps of 4 samples, as would 6 ratings and their replay.
    trainer.follow_rule_change(6, is_new=is_new)
    young = trainer.train(samples, completions_of(samples), thumbs=1)
    assert (young.learning_rate, young.averaged) == (rate * updates[1].learning_rate, 3 / 4)
    moved = [name for name, weight in policy.weights.items() if not torch.equal(weight, before[name])]
    assert {name.partition("layers.")[2][0] for name in moved} == layers


def test_r10_a_restart_between_rounds_changes_nothing(policy, tiny_model, tmp_path):
    samples = [routed(policy, desk, desk == "cards") for desk in DESKS] * 2
    trainer = trainer_for(policy)
    for _ in range(2):
        trainer.train(samples, completions_of(samples), thumbs=1)
    checkpoints.save(policy, trainer, tmp_path / "v1")
    saved = snapshot(policy)
    trainer.train(samples, completions_of(samples), thumbs=1)

    restarted = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1)
    resumed = trainer_for(restarted)
    checkpoints.load(restarted, resumed, tmp_path / "v1")
    assert torch.equal(snapshot(restarted), saved)
    resumed.train(samples, completions_of(samples), thumbs=1)
    assert not torch.equal(snapshot(restarted), saved)
    torch.testing.assert_close(snapshot(restarted), snapshot(policy))


def test_a_shallower_adapter_answers_as_before_and_is_then_trained_on_every_layer(policy, tiny_model, tmp_path):
    shallow = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=0.5)
    samples, trainer = [routed(shallow, "cards", 1)] * 4, trainer_for(shallow)
    (reply,) = samples[0].completions
    trainer.train(samples, [reply])
    checkpoints.save(shallow, trainer, tmp_path / "v1")

    train(policy, [routed(policy, "fraud", 1)], rounds=1)  # As a learner that has just trained another agent.
    resumed = trainer_for(policy)
    checkpoints.load(policy, resumed, tmp_path / "v1")
    resumed.state()
    torch.testing.assert_close(policy.logits([reply]), shallow.logits([reply]))
    resumed.train(samples, [reply])
    assert all(weight.any() for weight in policy.weights.values())
    assert log_chance(policy, reply) > log_chance(shallow, reply)

    checkpoints.save(policy, resumed, tmp_path / "v2")
    with pytest.raises(PawlError, match=r"learner\.depth is lower"):
        checkpoints.load(shallow, trainer, tmp_path / "v2")


@pytest.mark.parametrize(("count", "steps", "passes"), [(0, 0, 0), (1, 3, 3), (30, 16, 2), (64, 16, 1), (101, 26, 1)])
def test_a_small_run_takes_more_passes_and_a_step_keeps_to_one_prompt_where_it_can(count, steps, passes):
    samples = [thumb(Completion([number % 2] * 200, [number]), 1) for number in range(count)]
    batches = in_batches(samples, 4, Random(0))
    assert len(batches) == steps
    assert sorted(each.tokens[0] for batch in batches for each in completions_of(batch.samples)) == sorted(
        list(range(count)) * passes
    )
    assert sum(len({each.prompt[0] for each in completions_of(batch.samples)}) > 1 for batch in batches) <= passes


def test_l6_a_save_that_is_cut_short_leaves_no_version_and_a_damaged_one_is_not_resumed(policy, tmp_path, monkeypatch):
    trainer = trainer_for(policy)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            checkpoints.save(policy, trainer, tmp_path / "v1")
    assert not (tmp_path / "v1").exists()

    next(iter(policy.weights.values())).data.fill_(torch.inf)
    checkpoints.save(policy, trainer, tmp_path / "v2")
    assert [path.name for path in tmp_path.glob("v*")] == ["v2"]
    with pytest.raises(PawlError, match="not finite"):
        checkpoints.load(policy, trainer, tmp_path / "v2")
    (tmp_path / "v2/adapter_model.safetensors").write_bytes(b"half")
    with pytest.raises(PawlError, match="cannot resume from v2"):
        checkpoints.load(policy, trainer, tmp_path / "v2")


@pytest.mark.parametrize(
    ("after", "probed", "reason"),
    [
        (Measurement(0.1, 0.85), -2.0, None),
        (Measurement(0.1, 0.3), -2.0, "the candidate's chance of making a valid tool call fell from 90% to 30%"),
        (Measurement(float("nan"), 0.9), -2.0, "the candidate's outputs are not finite"),
        (Measurement(0.1, 0.9), float("nan"), "the candidate's outputs are not finite"),
        (Measurement(0.5, 0.9), -2.0, "the candidate's KL stayed at 0.5, and learner.max_kl is 0.25"),
        (
            Measurement(0.0, 0.9),
            -1.0,
            "the candidate is too close to the base model for an engine to prove that it serves it",
        ),
    ],
)
def test_r9_what_refuses_a_candidate(after, probed, reason):
    update = Update(1, 0, 1.0, 1e-3, 1.0, Measurement(0.0, 0.9), after)
    assert refusal(update, Probe([], [], [probed], [-1.0]), max_kl=0.25) == reason

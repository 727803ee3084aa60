"""Practice from the config to a version, with the embedded engine and a tiny model."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from typing import get_args

import pytest

from _pawl_core.chat import tool_call
from _pawl_core.config import EngineConfig, MethodName, RecipeName
from _pawl_engine.embedded import Engine, create_app
from _pawl_learner.objectives.policy_gradient import PolicyGradient
from _pawl_learner.objectives.thumbs import Thumb
from _pawl_learner.rl.recipes import RECIPES
from _pawl_learner.training.trainer import Trainer
from pawl_environments._rollouts.episodes import EpisodeRunner
from tests.learner.rl import tiny_desk
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.learning import learn, rated
from tests.support.processes import pawl as command
from tests.support.scripted import call
from tests.support.serving import eventually, running
from tests.support.wire import user

METHODS = {
    "anchored-grpo": ["branching", "self-imitation"],
    "grpo": ["success-replay", "task-choice", "more-attempts", "hints", "doubtful-steps"],
    "dr-grpo": ["branching"],
    "dapo": ["growing-turn-cap", "over-turn-mask"],
    "cispo": ["self-imitation"],
    "lite-ppo": ["gated-steps"],
    "nsr": [],
    "w-reinforce": ["void-filter"],
    "nft": ["entropy-control"],
    "rl-zvp": list(get_args(MethodName)),
}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """A model that looks up, and then picks either desk."""

    def exchange(name, arguments, result):
        made = {"role": "assistant", "content": "", "tool_calls": [tool_call("", name, arguments)]}
        return [made, {"role": "tool", "content": result}]

    steps = []
    for prompt in ("My card is lost.", "Hello there!"):
        looked_up = user(prompt) + exchange("lookup", {}, "lost")
        steps.append((user(prompt), call("lookup").raw))
        for desk in ("cards", "fraud"):
            steps.append((looked_up, call("route_ticket", desk=desk).raw))
            steps.append((looked_up + exchange("route_ticket", {"desk": desk}, f"Sent to the {desk} desk."), "Sent."))
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("desk") / "model")
    tiny.teach_steps(folder, steps, [{"function": {"name": name}} for name in ("route_ticket", "lookup")])
    with running(create_app(Engine(EngineConfig(model=str(folder))))) as url:
        yield {"model": str(folder), "urls": [url]}


@pytest.fixture
def start(served, tmp_path):
    with ExitStack() as stack:

        def start(agents=None, environment=None, **practice):
            practice = {"environments": ["desk"], "episodes": 32, "group_size": 8, "groups_per_batch": 1, **practice}
            settings = {
                "engine": served,
                "learner": {"depth": 1.0, "dtype": "float32", "promote": "always"},
                "environments": {"desk": {"file": tiny_desk.__file__, **(environment or {})}},
                "agents": {name: {"practice": practice | own} for name, own in (agents or {"support": {}}).items()},
            }
            return stack.enter_context(gateway(tmp_path, settings))

        yield start


@pytest.mark.slow
def test_every_recipe_and_method_makes_a_version_through_pawl_learn(start, tmp_path):
    assert set(METHODS) == set(get_args(RecipeName))
    pawl = start(
        {recipe: {"recipe": recipe, "methods": methods} for recipe, methods in METHODS.items()},
        environment={"max_steps": 6},
        episodes=24,
        updates_per_batch=2,
    )
    result = command("learn", "--once", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for recipe, methods in METHODS.items():
        (run,) = pawl.store.runs.newest(recipe, 2)
        assert pawl.ended(run.id)["status"] == "done", run
        assert (run.metrics["practice"]["episodes"], run.metrics["practice"]["missing"]) == (24, {})
        assert run.metrics["steps"] > run.metrics["non_finite_steps"] == 0
        assert run.metrics["after"]["kl"] > 0
        assert pawl.admin(f"/agents/{recipe}/versions/v1")["recipe"] == "+".join([recipe, *methods])
    assert not list((tmp_path / "data/adapters").glob("practice+*"))


@pytest.mark.slow
@pytest.mark.long
def test_practice_raises_the_pass_rate_that_pawl_eval_reports(start, tmp_path):
    pawl = start(episodes=192)
    assert pawl.ended(learn(pawl).id)["status"] == "done"
    result = command("eval", "desk", "-k", 60, "--split", "train", "--json", cwd=tmp_path)
    base, live = json.loads(result.stdout)["versions"].values()
    assert 0.2 < base["pass_at_1"]["value"] < 0.8 < live["pass_at_1"]["value"]
    assert live["gain"]["value"] == pytest.approx(live["pass_at_1"]["value"] - base["pass_at_1"]["value"])


@pytest.mark.parametrize("bound", [0, 2])
def test_episodes_run_ahead_of_the_trainer_by_no_more_than_the_bound(start, bound):
    practice = learn(start(max_staleness=bound, recipe="w-reinforce", episodes=24, group_size=4)).metrics["practice"]
    assert (practice["batches"], practice["staleness"]) == (6, bound)


def test_a_masked_episode_is_not_replayed_as_a_thumb_either(start, monkeypatch):
    monkeypatch.setitem(RECIPES, "anchored-grpo", replace(RECIPES["anchored-grpo"], masks=(lambda _: "masked",)))
    run = learn(start(episodes=16))
    practice = run.metrics["practice"]
    assert (run.status, practice["left_out"], practice["replayed"]) == ("skipped", {"masked": 16}, 0)


def test_a_call_that_failed_is_not_replayed_with_the_pass_that_it_was_part_of(start, monkeypatch):
    play, step, replayed = EpisodeRunner.play, Trainer._step, []

    async def with_a_failed_lookup(self, request):
        rollout = await play(self, request)
        first = rollout.steps[0]
        first.tool_results[:] = [replace(each, failed=True) for each in first.tool_results]
        return rollout

    def recording(self, batch, rate):
        passes = (each for each in batch if each.objective == Thumb(1, noise=0))
        replayed.extend(self._policy.tokenizer.decode(each.completions[0].tokens) for each in passes)
        return step(self, batch, rate)

    monkeypatch.setattr(EpisodeRunner, "play", with_a_failed_lookup)
    monkeypatch.setattr(Trainer, "_step", recording)
    learn(start(episodes=16))
    assert set(replayed) == {call("route_ticket", desk="cards").raw + tiny.END}


def test_r3_r6_ratings_and_episodes_share_a_step_that_trains_only_sampled_tokens(start, monkeypatch):
    pawl, batches, step = start(recipe="grpo", episodes=16, group_size=16), [], Trainer._step

    def recording(self, batch, rate):
        batches.append(batch)
        for sample in filter(lambda each: isinstance(each.objective, PolicyGradient), batch):
            tokens = [token for reply in sample.completions for token in reply.tokens]
            logprobs = self._policy.logits(sample.completions).log_softmax(-1)[range(len(tokens)), tokens]
            assert logprobs.tolist() == pytest.approx(sample.objective.behaviour_logprobs, abs=1e-3)
            if sample.objective.advantages[0] > 0:
                said = [call("lookup").raw, call("route_ticket", desk="cards").raw]
                assert self._policy.tokenizer.decode(tokens).startswith(tiny.END.join(said))
        return step(self, batch, rate)

    monkeypatch.setattr(Trainer, "_step", recording)
    reply = rated(pawl, max_tokens=4)
    assert learn(pawl).version == "v1"
    assert [type(sample.objective) for sample in batches[0]] == [PolicyGradient] * 16 + [Thumb]
    assert pawl.admin("/agents/support/versions/v1")["trained_on"] == [reply]
    assert pawl.admin("/agents/support/versions/v1")["recipe"] == "thumbs+grpo"

    # Thumbs are as noisy beside practice as they are alone.
    monkeypatch.undo()
    rated(pawl, max_tokens=4)
    assert learn(pawl).metrics["averaged"] < 1


def test_r4_a_run_with_no_signal_says_so(start):
    run = learn(start(environment={"max_steps": 1}, episodes=16))
    assert (run.status, run.reason) == (
        "skipped",
        "none of 16 episodes can be learned from: every attempt at a task scored the same",
    )


def test_r8_without_a_sandbox_practice_fails_and_ratings_are_still_learned(start, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    pawl = start(environments=["code"])
    run = learn(pawl)
    assert (run.status, "never run without a sandbox" in run.reason) == ("failed", True)
    rated(pawl, max_tokens=4)
    run = learn(pawl)
    assert (run.version, run.metrics["practice"]["episodes"]) == ("v1", 0)
    eventually(lambda: pawl.admin("/agents/support")["live"] == "v1")

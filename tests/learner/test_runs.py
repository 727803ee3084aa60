"""From logged traffic to a version: a real gateway and store, a scripted engine and a tiny model to train."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from _pawl_agent.engines.replica import Replica
from _pawl_control.status import outcome_of
from _pawl_learner.samples import credit
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.training.trainer import Trainer
from tests.support.learning import daemon, learn, rated
from tests.support.pictures import showing
from tests.support.samples import completions_of
from tests.support.scripted import Say, call
from tests.support.serving import eventually
from tests.support.wire import ROUTE, user


def test_a_version_records_its_parent_and_all_that_it_was_trained_on(start):
    pawl = start(replay=2)
    first = {rated(pawl, "up", str(number), temperature=0) for number in range(3)}
    assert learn(pawl).version == "v1"
    new = rated(pawl, "down")
    assert pawl.record(new)["learning"]["status"] == "waiting"
    run = learn(pawl)

    assert (run.status, run.metrics["new"], run.metrics["replayed"]) == ("done", 1, 2)
    version = pawl.admin("/agents/support/versions/v2")
    assert (version["parent"], version["recipe"], version["state"]) == ("v1", "thumbs", "candidate")
    assert version["revision"] == pawl.record(new)["revision"]
    assert set(version["trained_on"]) - first == {new}
    assert len(version["trained_on"]) == 3
    assert pawl.record(new)["learning"] == {"status": "learned", "run": run.id, "reason": None, "versions": ["v2"]}


@pytest.mark.parametrize(
    ("reply", "replayed", "rate"), [(call("route_ticket", desk="cards"), 40, 2), (Say("Try again."), 32, 1)]
)
def test_thumbs_on_listed_choices_are_replayed_more_in_larger_steps(start, engine, monkeypatch, reply, replayed, rate):
    engine.improvises, rates, train = lambda body: reply, [], Trainer.train

    def on_a_few(self, samples, *args, **options):
        rates.append({sample.objective.rate for sample in samples})
        return train(self, samples[:4], *args, **options)

    monkeypatch.setattr(Trainer, "train", on_a_few)
    pawl = start()
    for count in (40, 1):
        for number in range(count):
            rated(pawl, "up", str(number), tools=[ROUTE])
        run = learn(pawl)
    assert (run.metrics["replayed"], rates) == (replayed, [{1}, {rate}])


def test_a_runs_outcome_says_what_was_left_out_and_that_the_bound_cut_it_short(start, engine):
    pawl = start(max_kl=1e-4)
    engine.will("Hello there!", call("route_ticket", desk="moon"))
    for text in "ab":
        rated(pawl, "up", text, tools=[ROUTE])
    run = learn(pawl)
    said = outcome_of(replace(run, version="v1"))
    assert "1 left out, most often as a tool call's arguments broke its schema" in said
    assert f"{run.metrics['kept']:.0%} of the change kept, to stay within learner.max_kl" in said


def test_it_runs_only_when_there_is_something_new(start):
    pawl = start()
    reply = rated(pawl)
    learn(pawl)
    assert daemon(pawl).run_once() == []
    pawl.http.post("/admin/agents/support/train")
    run = learn(pawl)
    assert (run.status, run.reason, run.version) == ("skipped", "there are no new ratings", None)
    pawl.rate(reply, "down")
    assert learn(pawl).version == "v2"


def test_r10_a_run_is_bounded_and_its_backlog_is_worked_off_at_once(start):
    pawl = start(max_new=4, replay=2)
    for number in range(10):
        rated(pawl, "up", str(number))
    figures = [[run.metrics[name] for name in ("new", "replayed", "backlog")] for run in daemon(pawl).run_once()]
    assert figures == [[4, 0, 6], [4, 2, 2], [2, 2, 0]]
    assert pawl.admin("/agents/support")["backlog"] == 0


def test_training_is_exact_across_a_summary_and_on_responses(start, engine, trained):
    engine.context_tokens = 1500
    engine.improvises = lambda body: Say("Hello there!" if "tools" in body else "One moment.")
    pawl, steps, previous = start(), [], None
    while len(steps) < 2:
        previous = pawl.openai.responses.create(model="support", input="Hi " * 60, previous_response_id=previous).id
        steps = pawl.record(previous)["steps"]
    pawl.rate(previous, "up")
    learn(pawl)
    (turn,) = [sample for sample in trained[-1] if sample.interactions == (previous,)]
    assert [step["purpose"] for step in steps] == ["summary", "act"]
    assert [(r.prompt, r.tokens) for r in turn.completions] == [(s["prompt_token_ids"], s["token_ids"]) for s in steps]
    assert "One moment." in engine.tokenizer.decode(turn.completions[-1].prompt)


def test_a_denied_call_is_learned_from_and_an_image_says_why_it_is_not(start, engine, trained):
    pawl = start(sections={"agents": {"support": {"mcp_servers": ["toolbox"], "require_approval": ["lookup"]}}})
    engine.will(call("lookup", order="7"))
    asked = pawl.openai.responses.create(model="support", input="Hi")
    denial = {"type": "mcp_approval_response", "approval_request_id": asked.output[-1].id, "approve": False}
    pawl.openai.responses.create(model="support", input=[denial], previous_response_id=asked.id)
    engine._tokens = lambda *_: ([1], [2])
    pictured = rated(pawl, "up", showing(f"{engine.url}/never-fetched.png"))
    learn(pawl)
    assert [(sample.interactions, sample.approval) for sample in trained[-1]] == [((asked.id,), 0)]
    assert "its images cannot be read" in pawl.record(pictured)["learning"]["reason"]


def test_r3_only_sampled_tokens_are_trained_not_tool_results(start, engine, trained, monkeypatch):
    monkeypatch.setattr(credit, "CLOSING_TEXT_CHANCE", 1)
    pawl = start()
    engine.will(call("mixed"), "Done.")
    steps = pawl.record(rated(pawl))["steps"]
    learn(pawl)
    assert [(r.prompt, r.tokens) for r in completions_of(trained[-1])] == [
        (s["prompt_token_ids"], s["token_ids"]) for s in steps
    ]


def test_a_rating_covers_the_clients_tool_calls_and_fades_over_earlier_turns(start, engine, trained):
    pawl = start(replay=0)
    engine.will("One.", "Two.", "Three.", call("route_ticket", desk="cards"), "Sent.")
    history, ids = [], []
    for number in range(5):
        if number < 4:
            history += user(f"Question {number}")
        else:
            history.append({"role": "tool", "tool_call_id": history[-1]["tool_calls"][0]["id"], "content": "ok"})
        reply = pawl.ask(history, tools=[ROUTE])
        history.append(reply.choices[0].message.model_dump())
        ids.append(reply.id)

    def shares():
        learn(pawl)
        return {sample.interactions: (sample.approval, sample.weight) for sample in trained[-1]}

    pawl.rate(ids[4], "down")
    assert shares() == {(ids[3], ids[4]): (0, 1), (ids[2],): (0, 0.5), (ids[1],): (0, 0.25)}
    # A turn's own rating stands, and several raters are averaged.
    pawl.rate(ids[2], "up")
    pawl.rate(ids[4], score=0.5, user="another")
    assert shares() == {(ids[3], ids[4]): (0.25, 1), (ids[2],): (1, 1), (ids[1],): (1, 0.5), (ids[0],): (1, 0.25)}


def test_r2_r7_r8_each_rating_that_is_left_out_says_why(start, engine):
    pawl = start()
    engine.will(
        Say("Hello there!", loses_a_token=True),
        Say('<tool_call>\n{"name": "look', finish_reason="length"),
        "",
    )
    reasons = {
        rated(pawl, stream=True): "do not match its own token counts",
        rated(pawl): "malformed or cut off",
        rated(pawl, "down"): "empty",
        rated(pawl, "up", "long " * 50_000): "tokens allowed by the model's context and the learner's memory",
        (commented := pawl.ask().id): "no rating or score",
    }
    pawl.rate(commented, comment="Hm.")
    run = learn(pawl)
    assert (run.status, sum(run.metrics["left_out"].values())) == ("skipped", 5)
    for reply, reason in reasons.items():
        learning = pawl.record(reply)["learning"]
        assert learning["status"] == "skipped"
        assert reason in learning["reason"]
        assert reason in run.reason

    engine.will(Say("Cut off in the", finish_reason="length"))
    rated(pawl)
    rated(pawl, "down", "long " * 700)
    assert (learn(pawl).metrics["new"], pawl.admin("/agents/support")["backlog"]) == (2, 0)


def test_a_disliked_loop_that_is_cut_off_is_learned_from(start, engine):
    pawl, cut_off = start(), Say('<tool_call>\n{"name": "look', finish_reason="length")
    engine.will(call("lookup", order="7"), call("lookup", order="8"), cut_off)
    no_loop = rated(pawl, "down")
    engine.will(call("lookup", order="7"), call("lookup", order="7"), cut_off)
    loop = rated(pawl, "down")
    learn(pawl)
    assert [pawl.record(each)["learning"]["status"] for each in (no_loop, loop)] == ["skipped", "learned"]


def test_a_record_that_breaks_the_reader_costs_only_itself(start, monkeypatch):
    pawl, read = start(), TurnReader.read
    odd, _ = rated(pawl, "up", "Odd"), rated(pawl)
    monkeypatch.setattr(TurnReader, "read", lambda reader, name: {}["a secret"] if name == odd else read(reader, name))
    assert learn(pawl).metrics["new"] == 1
    assert pawl.record(odd)["learning"]["reason"] == "it could not be read (KeyError)"


def test_a_run_that_fails_or_is_killed_loses_no_rating(start, monkeypatch):
    pawl = start()
    rated(pawl)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", lambda *_, **__: 1 / 0)
        assert learn(pawl).status == "failed"
    killed = pawl.store.runs.request("support", "request")
    pawl.store.runs.take(["support"], seconds=0.5)
    run, behind_it = daemon(pawl).run_once()
    assert (run.id, run.version, run.metrics["new"]) == (killed.id, "v1", 1)
    assert (behind_it.status, behind_it.reason) == ("skipped", "there are no new ratings")


def test_a_refused_candidate_makes_no_version(start, engine, monkeypatch):
    pawl = start()
    engine.will(call("lookup", order="7"))
    reply, train = rated(pawl), Trainer.train

    def stops_calling(self, samples, watched, **options):
        update = train(self, samples, watched, **options)
        return replace(update, after=replace(update.after, valid_calls=0.0))

    monkeypatch.setattr(Trainer, "train", stops_calling)
    run = learn(pawl)
    assert (run.status, pawl.admin("/agents/support/versions")["data"]) == ("skipped", [])
    assert "valid tool call fell" in pawl.record(reply)["learning"]["reason"]


def test_a_version_that_the_engine_refuses_gives_its_ratings_back(start, engine):
    pawl = start(promote="always")
    engine.refuses_loads = True
    rated(pawl)
    assert pawl.ended(learn(pawl).id)["status"] == "failed"
    assert [pawl.admin("/agents/support")[key] for key in ("live", "head", "backlog")] == ["base", "base", 1]


def test_thumbs_are_averaged_and_a_version_that_is_given_up_leaves_only_the_average_to_build_on(start, monkeypatch):
    pawl, train, is_ahead = start(), Trainer.train, []

    def spying(self, *args, **options):
        is_ahead.append(bool(self.state()["adam"]["latest"]))
        return train(self, *args, **options)

    def share():
        rated(pawl)
        return learn(pawl).metrics["averaged"]

    monkeypatch.setattr(Trainer, "train", spying)
    assert [share(), share(), share()] == pytest.approx([1, 3 / 4, 5 / 9])
    pawl.store.registry.set_head("support", "v2", "v3 was given up")
    share()
    assert is_ahead == [False, False, True, False]


def test_a_rollback_during_a_run_is_not_undone_by_it(start, monkeypatch):
    pawl = start()
    rated(pawl)
    learn(pawl)
    pawl, train = start(promote="always"), Trainer.train

    def rolled_back_meanwhile(self, samples, watched, **options):
        pawl.http.post("/admin/agents/support/rollback", json={"version": "base"}).raise_for_status()
        return train(self, samples, watched, **options)

    monkeypatch.setattr(Trainer, "train", rolled_back_meanwhile)
    rated(pawl)
    assert "the operator chose another version" in learn(pawl).reason
    assert [pawl.admin("/agents/support")[key] for key in ("live", "head")] == ["base", "base"]


def test_a_run_waits_for_an_engine_that_is_still_loading(start, monkeypatch):
    pawl = start()
    rated(pawl)
    with ThreadPoolExecutor() as pool, monkeypatch.context() as loading:
        loading.setattr(Replica, "is_starting", True)
        eventually(lambda: pawl.admin("/agents/support/status")["engine"]["state"] == "starting")
        run = pool.submit(learn, pawl)
        eventually(lambda: "once the engine has loaded" in pawl.admin("/agents/support/status")["learner"]["summary"])
        time.sleep(0.5)
        assert [each["status"] for each in pawl.admin("/agents/support/runs")["data"]] == ["queued"]
    assert run.result().version == "v1"

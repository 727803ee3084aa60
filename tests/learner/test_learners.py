"""Several learners on one store, and a change of base model."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from _pawl_learner.training.trainer import Trainer
from _pawl_store.versions.runs import Runs
from tests.support import tiny
from tests.support.learning import daemon, learn, rated
from tests.support.scripted import Say, call
from tests.support.serving import eventually
from tests.support.wire import ROUTE


def test_a_learner_keeps_its_agent_for_as_long_as_it_trains(start, store_url, monkeypatch):
    pawl, train, taken = start(store=store_url), Trainer.train, []
    pawl.config.learner.lease_seconds = 2

    def slowly(self, samples, watched, **options):
        time.sleep(3)
        taken.append(pawl.store.runs.take(["support"], 60))
        return train(self, samples, watched, **options)

    monkeypatch.setattr(Trainer, "train", slowly)
    rated(pawl)
    assert (learn(pawl).version, taken) == ("v1", [None])


def test_a_learner_whose_lease_lapsed_cannot_publish(start, store_url, monkeypatch):
    pawl, train = start(store=store_url), Trainer.train
    frozen, thawed = threading.Event(), threading.Event()

    def freezing(self, samples, watched, **options):
        frozen.set()
        thawed.wait(120)
        return train(self, samples, watched, **options)

    reply = rated(pawl)
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(pawl.config.learner, "lease_seconds", 0.5)
            patch.setattr(Trainer, "train", freezing)
            renew = Runs.renew
            monkeypatch.setattr(Runs, "renew", lambda runs, lease: lease.seconds > 1 and renew(runs, lease))
            stale = pool.submit(daemon(pawl).run_once)
            eventually(frozen.is_set)
        runs = daemon(pawl).run_once()
        thawed.set()
    assert [run.version for run in stale.result()] == ["v1"] == [run.version for run in runs if run.version]
    (version,) = pawl.admin("/agents/support/versions")["data"]
    assert [path.name for path in pawl.config.adapter_path("").iterdir()] == [version["adapter"]]
    assert pawl.record(reply)["learning"]["versions"] == ["v1"]


def test_a_new_base_model_is_taught_the_old_ratings_in_its_own_tokens(start, engine, trained, tmp_path):
    pawl, routing = start(), call("route_ticket", desk="cards")
    engine.will(routing, Say("Cut off in the", finish_reason="length"))
    replies = {rated(pawl, tools=[ROUTE]), rated(pawl, "down")}
    learn(pawl)

    engine.model = str(tiny.build_model(tmp_path / "newer", "mistral", vocabulary=280))
    pawl, tokenizer = start(), tiny.load(engine.model)[1]
    run = learn(pawl)
    version = pawl.admin("/agents/support/versions/v2")
    assert (run.metrics["imported"], version["parent"], version["base_model"]) == (2, "base", engine.model)
    assert set(version["trained_on"]) == replies
    seen = {sample.approval: sample.completions[0] for sample in trained[-1]}
    assert tokenizer.decode(seen[1].tokens) == routing.raw + tiny.END
    assert tokenizer.decode(seen[0].tokens) == "Cut off in the"
    assert tokenizer.decode(seen[0].prompt).endswith(f"Hi{tiny.END}<|turn|>assistant\n")
    assert tokenizer.decode(seen[1].tokens[max(seen[1].choices) :]).startswith("cards")
    assert daemon(pawl).run_once() == []

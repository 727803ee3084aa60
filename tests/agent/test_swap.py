"""Versions going live, and coming back."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from _pawl_agent import GuestPool
from _pawl_agent.engines.pool import ReplicaPool
from _pawl_agent.engines.reconciler import Reconciler
from _pawl_agent.engines.router import Router
from _pawl_core import VersionState
from _pawl_core.config import load_config
from _pawl_store import Store
from tests.support.gateway import publish, write_config
from tests.support.scripted import BASE_LOGPROBS, MODEL, Say, ScriptedEngine
from tests.support.serving import eventually, running


def swap(pawl, agent="support"):
    return pawl.ended(publish(pawl.store, agent))


def states(pawl):
    return {each["name"]: each["state"] for each in pawl.admin("/agents/support/versions")["data"]}


def command(pawl, action, **body):
    return pawl.http.post(f"/admin/agents/support/{action}", json=body or None)


def test_once_a_run_is_done_its_version_answers_for_that_agent_alone(pawl, engine):
    assert swap(pawl)["status"] == "done"
    assert [pawl.answering(model) for model in ("support", "support@base", "plain")] == ["v1", "base", "base"]
    assert [request["model"] for request in engine.requests] == ["support-v1", MODEL, MODEL]
    assert pawl.admin("/agents/support")["live"] == "v1"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"probe_logprobs": BASE_LOGPROBS}, "answers as the base model does"),  # L1
        ({"probe_logprobs": [-0.1, -9.0]}, "from the learner's"),
        ({"probe_logprobs": []}, "no top logprobs"),
        ({"probe_logprobs": [-3.0, -5.0], "base_logprobs": [-4.0, -6.0]}, "must serve engine.model's weights"),
        ({"refuses_loads": True}, "greater than max_lora_rank 16; raise vLLM's --max-lora-rank"),  # L3
    ],
)
def test_a_version_that_the_engine_cannot_prove_never_answers(pawl, engine, fault, cause):
    swap(pawl)
    vars(engine).update(fault)
    run = swap(pawl)
    assert run["status"] == "failed"
    assert cause in run["reason"]
    assert (states(pawl), pawl.answering()) == ({"v1": "live", "v2": "refused"}, "v1")
    assert command(pawl, "promote", version="v2").status_code == pawl.post_chat(model="support@v2").status_code == 502
    assert pawl.admin("/agents/support")["head"] == "v1"


def test_the_probe_allows_for_as_much_rounding_as_the_base_model_shows(pawl, engine):
    # The adapter moves the probe by 0.75, so 0.1875 is allowed, and twice the base model's error on top.
    engine.probe_logprobs = [-0.8, -3.3]
    assert "are 0.3 from the learner's, where 0.188 is allowed" in swap(pawl)["reason"]
    engine.base_logprobs = [-1.1, -2.1]
    assert swap(pawl)["status"] == "done"
    engine.probe_logprobs = engine.base_logprobs = [-1.4, -2.4]
    assert "answers as the base model does" in swap(pawl)["reason"]


def test_a_server_without_lora_still_serves_logs_and_takes_ratings(start):
    plain = ScriptedEngine(lora=False)
    with running(plain.app) as url:
        pawl = start(engine={"model": MODEL, "urls": [url]})
        assert "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING" in swap(pawl)["reason"]
        reply = pawl.ask()
    pawl.rate(reply.id, "up")
    assert (pawl.record(reply.id)["version"], pawl.admin("/agents/support")["backlog"]) == ("base", 1)


@pytest.mark.slow
def test_l4_l7_a_request_keeps_its_version_through_many_swaps_and_adapters_stay_bounded(pawl, engine):
    swap(pawl)
    gate = threading.Event()
    engine.will(Say(calls=[("lookup", {"order": "7"})], gate=gate))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(pawl.ask)
        eventually(lambda: engine.requests)
        for number in range(2, 52):
            swap(pawl)
            assert pawl.answering() == f"v{number}"
            assert "support-v1" in engine.adapters
            assert len(engine.adapters) <= 5
        gate.set()
    assert engine.requests[-1]["model"] == "support-v1"
    assert [step["version"] for step in pawl.record(slow.result().id)["steps"]] == ["v1", "v1"]
    eventually(lambda: set(engine.adapters) == {"support-v49", "support-v50", "support-v51"})


def test_l5_an_engine_that_forgot_its_adapters_gets_them_again(pawl, engine, stream):
    swap(pawl)
    engine.adapters.clear()
    assert pawl.record(pawl.ask(stream=stream).id)["version"] == "v1"
    assert engine.requests[-1]["model"] == "support-v1"

    engine.refuses_loads = True
    engine.adapters.clear()
    assert pawl.post_chat(stream=stream).status_code == 502
    assert len(engine.requests) == 1


def test_l2_rollbacks_walk_back_and_no_name_is_used_twice(start):
    pawl = start()
    swap(pawl)
    swap(pawl)
    for expected in ("v1", "base"):
        assert command(pawl, "rollback").json()["live"] == pawl.answering() == expected
    assert command(pawl, "rollback").status_code == 409

    pawl = start()
    assert swap(pawl)["version"] == "v3"
    assert pawl.admin("/agents/support/versions/v3")["parent"] == "base"
    assert command(pawl, "promote", version="v2").json()["live"] == start().answering() == "v2"


def test_a_candidate_waits_for_the_operator(pawl):
    assert command(pawl, "promote").status_code == 409
    assert pawl.ended(publish(pawl.store, state=VersionState.CANDIDATE))["status"] == "done"
    assert (pawl.answering(), pawl.answering("support@v1")) == ("base", "v1")
    assert command(pawl, "promote", version="v7").status_code == 404
    assert command(pawl, "promote").status_code == 200
    assert (pawl.answering(), states(pawl)) == ("v1", {"v1": "live"})


def test_an_adapter_is_never_applied_to_another_base_model(start, engine):
    swap(start())
    engine.model = "newer"
    pawl = start(engine={"model": "newer", "urls": [engine.url]})
    assert pawl.answering() == pawl.admin("/agents/support")["live"] == "base"
    assert pawl.post_chat(model="support@v1").status_code == 400
    assert command(pawl, "rollback").status_code == 409

    engine.model = MODEL
    assert start().answering() == "v1"


def test_a_slow_earlier_announcement_does_not_undo_a_learners_hold(engine, tmp_path, monkeypatch):
    config = load_config(write_config(tmp_path, {"engine": {"model": MODEL, "urls": [engine.url]}}))
    begun, written = threading.Event(), []

    def announce(presence, seconds):
        if not begun.is_set():
            begun.set()
            time.sleep(0.2)
        written.append(presence.busy)

    async def hold(guest):
        async with guest.running():
            await asyncio.to_thread(begun.wait)
            with guest.holding(SimpleNamespace(adapter="held")):
                await asyncio.to_thread(eventually, lambda: len(written) > 1)

    with closing(Store(config)) as store:
        monkeypatch.setattr(store.gateways, "announce", announce)
        asyncio.run(hold(GuestPool(config, store)))
    assert written[:2] == [[], ["held"]]


def test_an_adapter_that_a_learner_has_only_just_announced_is_not_unloaded(engine, tmp_path):
    config = load_config(write_config(tmp_path, {"engine": {"model": MODEL, "urls": [engine.url]}}))

    async def reconcile(store):
        pool = ReplicaPool(config)
        (replica,), router = pool.replicas, Router(config, store, pool)
        while not router.is_leader:
            await router.refresh()
        engine.adapters |= {name: str(config.adapter_path_on_engine(name)) for name in ("held", "left over")}
        with GuestPool(config, store).holding(SimpleNamespace(adapter="held")):
            await replica.check()
            await Reconciler(store.registry, router, pool, 4).sync()

    with closing(Store(config)) as store:
        asyncio.run(reconcile(store))
    assert list(engine.adapters) == ["held"]

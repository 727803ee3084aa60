"""The offline gate: its checks on paper, and then with the embedded engine and a tiny model."""

import json
import math
import shutil
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from random import Random

import pytest

from _pawl_control.release import (
    Behaviour,
    check_ability,
    check_behaviour,
    check_calls,
    check_ratings,
    check_tasks,
    check_thinking,
    offline_verdict,
)
from _pawl_control.release.offline_rules import paired_mean
from _pawl_core import Step
from _pawl_core.chat import tool_call
from _pawl_core.config import EngineConfig
from _pawl_engine.embedded import Engine, create_app
from _pawl_learner.evaluation.behaviour import Prompt, behaviour_of
from _pawl_learner.samples.replay import is_held_out, replay_order
from _pawl_store import HELD_OUT, Replayable
from benchmarks._saboteur import Saboteur
from pawl_environments._tasks import Freeze
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.learning import learn
from tests.support.scripted import call
from tests.support.serving import running
from tests.support.wire import ROUTE, user

SOUND = Behaviour(broken=False, repeats=False, idle=False, words=20)
TICKET = "My card is lost."
OTHERS = [f"{number} card is lost." for number in range(6)]


def test_a_paired_mean():
    # Deviations of -2, -1 and 3 have a variance of 7.
    assert paired_mean([0, 1, 5]) == pytest.approx((2, math.sqrt(7 / 3)))


def test_held_out_ratings_count_less_with_age_so_an_old_rule_cannot_block_a_new_one():
    assert check_ratings([0.5] * 5, [1] * 5).result == "skipped"
    assert [check_ratings(gains * 4, [1] * 8).result for gains in ([0.1, 0.2], [0.1, -0.1], [-0.1, -0.2])] == [
        "better",
        "ok",
        "failed",
    ]
    assert check_ratings([0.5] * 16 + [-0.5] * 48, [1] * 64).result == "ok"
    assert check_ratings([-0.5] * 48 + [0.5] * 16, [1] * 64).result == "failed"


def test_old_ratings_are_seldom_replayed():
    pool = [Replayable(f"{number:05}", 1, 1) for number in range(10_000)]
    assert 0.6 < sum(int(each) >= 10_000 - 512 for each in replay_order(pool, Random(0))[:200]) / 200 < 0.75


def test_the_held_out_share_is_even_over_any_stride():
    for stride in (1, 2, 3, 8, 20):
        assert sum(is_held_out(serial * stride, 0.125) for serial in range(400)) == pytest.approx(50, abs=5)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"broken": True}, "valid calls"),
        ({"repeats": True}, "repetition"),
        ({"idle": True}, "doing the job"),
        ({"words": 400}, "length"),
    ],
)
def test_each_fault_of_behaviour_fails_its_own_check_unless_the_live_version_shares_it(change, name):
    faulty = [replace(SOUND, **change)] * 3 + [SOUND] * 9
    assert [each.name for each in check_behaviour(faulty, [SOUND] * 12) if each.result == "failed"] == [name]
    assert offline_verdict(check_behaviour(faulty, faulty))[0] == "passed"


@pytest.mark.parametrize(
    ("words", "corrected", "result"), [(1, [], "failed"), (1, [1, 3], "ok"), (1, [60], "failed"), (300, [250], "ok")]
)
def test_answers_may_become_as_short_or_as_long_as_their_corrections(words, corrected, result):
    checks = check_behaviour([replace(SOUND, words=words)], [replace(SOUND, words=48)], corrected=corrected)
    assert (checks[-1].name, checks[-1].result) == ("length", result)


def test_behaviour_is_read_from_the_reply(policy):
    def of(content, needs_a_call=False):
        step = Step("m", "v", "r", {}, user("Hi"), [ROUTE], token_ids=policy.tokenizer.encode(content), content=content)
        return behaviour_of(Prompt(("i", 0), step, needs_a_call), step, policy.vocabulary)

    assert of("Hello there") == replace(SOUND, words=2)
    assert of("Hello there", needs_a_call=True).idle is of("").idle is True
    assert of("so sorry " * 10).repeats
    assert of('<tool_call>\n{"name": "rou').broken


def test_small_losses_of_ability_or_pass_rate_cannot_add_up():
    assert check_ability([0.66], [0.7], [0.7], 0.05).result == "ok"
    assert check_ability([0.63], [0.7], [0.66], 0.05).result == "failed"
    assert check_ability([0.5], [0.7], [0.5], 0.05).result == "ok"  # The operator has chosen such a live version.
    pairs = [(True, True)] * 14 + [(False, True)] + [(False, False)] * 5
    assert [check_tasks("desk", pairs, best).result for best in (0.75, 0.9)] == ["ok", "failed"]


def test_a_check_that_could_not_be_made_is_no_pass():
    blind = [check_ability([0.001], [0.001], [0.001], 0.05), check_tasks("desk", [(False, False)] * 8, 0)]
    blind += [check_thinking([(0, 0)] * 4), check_calls([(False, False)] * 8)]
    assert ({each.result for each in blind}, offline_verdict(blind)[0]) == ({"skipped"}, "held")
    assert offline_verdict([*blind, check_thinking([(20, 20)])])[0] == "held"
    unfinished, broken = replace(SOUND, words=None, ends_in_thought=True), replace(SOUND, words=None, broken=True)
    able = check_ability([0.7], [0.7], [0.7], 0.05)
    assert offline_verdict([able, *check_behaviour([unfinished, broken], [unfinished, broken])])[0] == "held"
    assert offline_verdict(check_behaviour([unfinished] * 2, [SOUND] * 2))[1].startswith("finishing thoughts")
    assert "length" not in [each.name for each in check_behaviour(*[[replace(SOUND, cut_off=True)]] * 2)]


def test_thoughts_may_not_vanish_or_shrink():
    results = [check_thinking([(own, 200)] * 2 + [(own or 200, 200)] * 2).result for own in (0, 20, 100, 900)]
    assert results == ["failed", "failed", "ok", "ok"]


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """A model that picks either desk."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("desk") / "model")
    steps = []
    for ticket, desk in product((TICKET, *OTHERS), ("cards", "fraud")):
        made = {"role": "assistant", "content": "", "tool_calls": [tool_call("", "route_ticket", {"desk": desk})]}
        steps.append((user(ticket), call("route_ticket", desk=desk).raw))
        steps.append(([*user(ticket), made, {"role": "tool", "content": "Done."}], "Sent."))
    tiny.teach_steps(folder, steps, [ROUTE])
    with running(create_app(Engine(EngineConfig(model=str(folder))))) as url:
        yield {"model": str(folder), "urls": [url]}


@pytest.fixture
def gated(served, tmp_path):
    with ExitStack() as stack:

        def start(agent=None, **sections):
            stack.close()
            settings = {"engine": served, "agents": {"support": agent or {}}}
            return stack.enter_context(gateway(tmp_path, settings | sections))

        yield start


def thumbs(pawl, desk, count=64, **fields):
    replies = [pawl.ask(TICKET, tools=[ROUTE], seed=seed, max_tokens=40, **fields) for seed in range(count)]
    for reply in replies:
        pawl.rate(reply.id, "up" if desk in str(reply.choices[0].message.tool_calls) else "down")
    return [reply.id for reply in replies]


def case(prompt, desk, **fields):
    calls = [{"name": "route_ticket", "arguments": {"desk": desk}}]
    return json.dumps({"prompt": prompt, "tools": [ROUTE], "calls": calls, **fields})


def evaluated(pawl):
    run = pawl.ended(learn(pawl).id)
    assert run["version"], run["reason"]
    return run["metrics"]["gate"], pawl.admin(f"/agents/support/versions/{run['version']}")


@pytest.mark.slow
def test_a_better_version_goes_live_on_ratings_that_it_never_saw_and_bad_ones_do_not(gated):
    pawl = gated()
    replies = thumbs(pawl, "cards")
    report, version = evaluated(pawl)
    held_out = {reply for reply in replies if pawl.record(reply)["learning"]["reason"] == HELD_OUT}
    assert len(held_out) == 8
    assert not held_out & set(version["trained_on"])
    assert (report["checks"][0]["result"], version["state"]) == ("better", "live")
    assert [each["action"] for each in version["decisions"]] == ["passed", "promoted"]

    saboteur = Saboteur(pawl.config, pawl.store, "support")
    for fault in saboteur.faults:
        offered = saboteur.offer(fault)
        assert pawl.admin(f"/agents/support/versions/{offered.name}")["state"] == "rejected", fault
        assert [pawl.admin("/agents/support")[key] for key in ("live", "head")] == ["v1", "v1"]
    again = saboteur.offer_adapter(pawl.config.adapter_path(offered.adapter), "v1")
    assert (again.probe, again.evidence["gate"]["verdict"]) == (offered.probe, "rejected")
    assert "Name it, to promote it anyway" in pawl.http.post("/admin/agents/support/promote").text


@pytest.mark.slow
def test_p1_one_users_ratings_alone_do_not_make_a_version_live_for_the_others(gated):
    pawl = gated()
    pawl.ask(TICKET, user="another", max_tokens=1)
    thumbs(pawl, "cards", user="loud")
    report, version = evaluated(pawl)
    assert "only by one user's ratings" in report["checks"][0]["text"]
    assert (report["favoured"], version["state"]) == (False, "canary")


@pytest.mark.slow
def test_newer_ratings_release_held_out_ones_to_training(gated):
    pawl = gated(gate={"held_out_ratings": 2, "rehearsal": 0})
    replies = thumbs(pawl, "cards", 32)
    learn(pawl)
    reasons = [pawl.record(reply)["learning"]["reason"] for reply in replies]
    assert list(filter(None, reasons)) == ["it was held out, and is open to replay"] * 2 + [HELD_OUT] * 2


@pytest.mark.slow
def test_a_must_pass_case_outweighs_the_ratings(gated, tmp_path, monkeypatch):
    # The tiny model can spell only two desks. Sent to try the others, it breaks its calls, and never reaches the gate.
    monkeypatch.setattr("_pawl_learner.samples.select.with_tries", lambda examples, others: examples)
    pawl = gated()
    thumbs(pawl, "cards")
    assert evaluated(pawl)[1]["state"] == "live"

    (tmp_path / "cases.jsonl").write_text(case(TICKET, "cards"))
    pawl = gated(
        {"must_pass": ["vital"]},
        environments={"vital": {"file": "cases.jsonl"}},
        gate={"held_out_ratings": 1},
        learner={"replay": 0},
    )
    for _ in range(4):
        thumbs(pawl, "fraud", 32)
        report, version = evaluated(pawl)
        if version["state"] == "rejected":
            break
    assert report["reason"] == "vital: it fails 1 of 1 must-pass cases, of which the live version passes 1"


@pytest.mark.slow
def test_must_pass_takes_a_frozen_set_and_an_absent_one_is_no_pass(gated):
    pawl = gated({"must_pass": ["frozen:vital"]}, gate={"held_out": 0})
    thumbs(pawl, "cards", 32)
    report, version = evaluated(pawl)
    assert (version["state"], "has no frozen set 'vital'" in report["reason"]) == ("candidate", True)

    liked = next(each for each in thumbs(pawl, "cards", 32) if pawl.store.feedback.of(each)[0].rating == "up")
    Freeze(name="vital", ids=[liked]).execute(pawl.store, "support")
    report, version = evaluated(pawl)
    assert (report["checks"][-1]["text"], liked in version["trained_on"]) == ("it passes all 1 must-pass cases", False)


@pytest.mark.slow
def test_with_no_rating_held_out_the_environments_test_tasks_decide(gated, tmp_path):
    cases = [case(TICKET, "fraud", split="train"), *(case(prompt, "fraud", split="test") for prompt in OTHERS)]
    (tmp_path / "cases.jsonl").write_text("\n".join(cases))
    pawl = gated(
        {"practice": {"environments": ["desk"], "episodes": 8}},
        environments={"desk": {"file": "cases.jsonl"}},
        gate={"held_out": 0},
    )
    thumbs(pawl, "fraud", 32)
    report, _ = evaluated(pawl)
    assert report["checks"][-1]["text"].startswith("it passes 100% of 6 test tasks")
    pawl.http.post("/admin/agents/support/promote").raise_for_status()
    offered = Saboteur(pawl.config, pawl.store, "support").offer("never_calls")
    assert offered.evidence["gate"]["verdict"] == "rejected"
    assert offered.evidence["gate"]["reason"].endswith("of 6 test tasks, where an earlier version passed 100%")


@pytest.mark.slow
def test_a_version_waits_while_no_engine_can_examine_it(gated, served, monkeypatch):
    # Or the run would wait for it, as for one that is loading.
    monkeypatch.setattr("_pawl_agent.engines.replica._START_SECONDS", 0)
    thumbs(gated(), "cards")
    with running(create_app(Engine(EngineConfig(model=served["model"])))) as gone:
        pass
    report, version = evaluated(gated(engine=served | {"urls": [gone]}))
    assert (report["verdict"], version["state"]) == ("unexamined", "candidate")
    report, version = evaluated(gated())
    assert (version["name"], version["state"]) == ("v1", "live")

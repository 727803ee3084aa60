"""Whose ratings a run learns from."""

from random import Random

import pytest

from _pawl_core.config import RatersConfig
from _pawl_learner.signals.rater_agreement import agreement
from _pawl_store import InteractionSummary, Trust
from _pawl_store.privacy.subjects import Subjects
from tests.support.learning import daemon, learn, rated
from tests.support.records import rating
from tests.support.scripted import call
from tests.support.wire import ROUTE

TOPICS = {"cards": "lost card", "payments": "late transfer", "fraud": "unknown charge", "accounts": "new address"}


def weights(users, inverting, trusted=()):
    """Each of `users` rates one ticket that went to a random desk. A tenth of the thumbs are slips."""
    rng, opinions, gists, subjects = Random(0), [], {}, Subjects(b"secret")
    for number, name in enumerate(users):
        right, chosen = rng.choices(list(TOPICS), k=2)
        gists[str(number)] = InteractionSummary(
            f"About my {TOPICS[right]}, case {number}", [("route", f'{{"to":"{chosen}"}}')], ""
        )
        opinions.append(rating(str(number), name, (right == chosen) ^ (rng.random() < 0.1) ^ (name in inverting)))
    trust = Trust(subjects, {subjects.user(name): "trusted" for name in trusted}, [])
    return {each.user: each.weight for each in agreement(opinions, gists, trust, RatersConfig())}


def test_a_rater_who_rates_against_the_others_loses_their_weight_however_much_they_rate():
    found = weights([*"abcdefghij" * 15, *"x" * 250], inverting="x")
    assert found.pop("x") < 0.01
    assert min(found.values()) > 0.8


def test_one_against_one_neither_is_doubted_unless_the_operator_trusts_the_other():
    assert weights("ax" * 100, inverting="x") == {"a": 1, "x": 1}
    assert weights("ax" * 100, inverting="x", trusted="a") == pytest.approx({"a": 1, "x": 0}, abs=0.01)


def test_a_run_caps_a_loud_rater_but_not_a_trusted_one_or_an_app_that_names_nobody(start):
    pawl = start(replay=0)

    def learned_from(name):
        for number in range(16):
            rated(pawl, user=f"user {number}")
        own = [rated(pawl, user=name) for _ in range(40)]
        learn(pawl)
        return sum(pawl.record(each)["learning"]["status"] == "learned" for each in own)

    assert learned_from("loud") < 16  # Each of the 40 is kept by chance, and 6 or 7 are expected.
    pawl.http.post("/admin/raters", json={"user": "expert", "standing": "trusted"}).raise_for_status()
    assert learned_from("expert") == learned_from(None) == 40


def test_what_is_blocked_quarantined_or_opted_out_says_why(start, engine, store_url):
    pawl = start(store=store_url)
    pawl.http.post("/admin/raters", json={"user": "troll", "standing": "blocked"}).raise_for_status()
    rule = pawl.http.post("/admin/agents/support/quarantines", json={"tool": "route_ticket"}).json()["id"]
    engine.will(call("route_ticket", desk="cards"))
    reasons = {
        (quarantined := rated(pawl, tools=[ROUTE])): f"it is in the quarantine {rule}",
        rated(pawl, user="troll"): "its rater is blocked",
        rated(
            pawl, store=False
        ): "its request had store: false, so only its usage was kept (the agent's always_store disregards that)",
        rated(pawl, extra_headers={"x-pawl-background": "1"}): "it was a front end's background job",
        rated(pawl, extra_headers={"x-pawl-train": "False"}): "its request opted out of training",
    }
    assert learn(pawl).status == "skipped"
    assert {reply: pawl.record(reply)["learning"]["reason"] for reply in reasons} == reasons
    pawl.http.delete(f"/admin/agents/support/quarantines/{rule}").raise_for_status()
    assert pawl.admin(f"/agents/support/versions/{learn(pawl).version}")["trained_on"] == [quarantined]
    assert pawl.post_chat({"x-pawl-train": "perhaps"}).status_code == 400


def test_an_opt_out_holds_for_the_rest_of_its_conversation(start):
    pawl, history = start(), [{"role": "user", "content": "Between us."}]
    history += [pawl.ask(history, store=False).choices[0].message.model_dump(), {"role": "user", "content": "And?"}]
    assert pawl.record(rated(pawl, "up", history))["learning"]["status"] == "skipped"
    assert "opted out" in learn(pawl).reason


def test_ratings_of_an_outage_are_left_out_and_those_of_a_refused_call_are_not(start, engine):
    pawl = start(sections={"mcp": {"call_timeout": 0.5}})
    engine.will(call("stall"), "Sorry.", call("refuse"), "Sorry.")
    outage, refusal = rated(pawl, "down"), rated(pawl, "down")
    learn(pawl)
    assert pawl.record(outage)["learning"]["reason"] == "the engine or a tool's server was down"
    assert pawl.record(refusal)["learning"]["status"] == "learned"


def test_after_a_rollback_the_same_ratings_are_neither_learned_nor_replayed(start):
    pawl = start()
    rated(pawl)
    learn(pawl)
    pawl.http.post("/admin/agents/support/rollback", json={"version": "base"}).raise_for_status()
    assert daemon(pawl).run_once() == []
    fresh = rated(pawl)
    version = pawl.admin(f"/agents/support/versions/{learn(pawl).version}")
    assert (version["parent"], version["trained_on"]) == ("base", [fresh])


def test_while_learning_is_paused_ratings_wait(start):
    pawl = start()
    pawl.http.post("/admin/agents/support/pause").raise_for_status()
    rated(pawl)
    pawl.http.post("/admin/agents/support/train")
    assert learn(pawl).reason == "learning is paused"
    pawl.http.post("/admin/agents/support/resume").raise_for_status()
    assert learn(pawl).metrics["new"] == 1

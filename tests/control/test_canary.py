"""Canaries through a real gateway, with a scripted engine."""

import base64
import json
from itertools import count, cycle, islice

import openai
import pytest
from fastapi import FastAPI, Request, Response

from _pawl_agent.engines.router import is_in_share
from _pawl_core import VersionState
from tests.support.gateway import publish
from tests.support.records import interaction, opened
from tests.support.scripted import MODEL, Say, call
from tests.support.serving import eventually, running
from tests.support.wire import user

_numbers = count()


def offer(pawl, **options):
    return pawl.ended(publish(pawl.store, state=VersionState.PASSED, **options))


def state(pawl, version="v1"):
    return pawl.admin(f"/agents/support/versions/{version}")["state"]


def last_decision(pawl):
    return pawl.admin("/agents/support/decisions")["data"][0]


def visit(pawl, **fields):
    response = pawl.post_chat(messages=user(f"Question {next(_numbers)}"), **fields).raise_for_status()
    return response.json()["id"], response.headers["x-pawl-version"]


def side_of(pawl, conversation):
    return visit(pawl, user="ann", headers={"x-pawl-conversation": conversation})[1]


def rate_until_decided(pawl, likes, **fields):
    for _ in range(100):
        for reply, version in (visit(pawl, **fields) for _ in range(10)):
            pawl.rate(reply, "up" if likes(version) else "down")
        if state(pawl) != "canary":
            break
    return state(pawl)


def test_a_canary_gets_its_share_of_a_users_conversations_and_keeps_each(pawl):
    offer(pawl)
    drawn = {name: side_of(pawl, name) for name in map(str, range(100))}
    assert 3 < list(drawn.values()).count("v1") < 42
    assert all(side_of(pawl, name) == drawn[name] for name in list(drawn)[:30])

    histories = {}
    while len(histories) < 2:
        question = user(f"Question {next(_numbers)}")
        reply = pawl.ask(question)
        histories[pawl.record(reply.id)["version"]] = [*question, reply.choices[0].message.model_dump()]

    def going_on(history):
        return {pawl.post_chat(messages=history + user(str(n))).headers["x-pawl-version"] for n in range(8)}

    assert [going_on(histories[version]) for version in ("v1", "base")] == [{"v1"}, {"base"}]
    pawl.http.post("/admin/agents/support/rollback").raise_for_status()
    assert going_on(histories["v1"]) == {"base"}
    assert {side_of(pawl, name) for name in drawn if drawn[name] == "v1"} == {"base"}


def test_a_client_cannot_work_out_a_conversations_side_even_from_the_canarys_id(tmp_path):
    draws = []
    for folder in ("one", "other"):
        with opened(tmp_path / folder) as store:
            draws.append([is_in_share(store, "canary", 0.5, interaction(str(name))) for name in range(64)])
    assert draws[0] != draws[1]


def test_five_raters_who_get_both_versions_roll_a_bad_one_back_and_one_alone_promotes_none(start):
    pawl = start(gate={"canary_share": 0.5})
    offer(pawl)
    for reply, version in (visit(pawl, user="fan") for _ in range(60)):
        pawl.rate(reply, "up" if version == "v1" else "down")
    assert "from 1 rater: too few to compare" in pawl.admin("/agents/support")["canary"]["standing"]
    pawl.store.raters.set_standing("user", "fan", "blocked")
    for name in islice(cycle("abcde"), 400):
        reply, version = visit(pawl, user=name)
        pawl.rate(reply, "down" if version == "v1" else "up")
        if state(pawl) != "canary":
            break
    assert state(pawl) == "rolled_back"


@pytest.mark.parametrize(("liked", "outcome"), [("v1", "live"), ("base", "rolled_back")])
def test_ratings_decide_it_with_no_learner_running(start, store_url, liked, outcome):
    pawl = start(store={"url": store_url})
    offer(pawl)
    assert rate_until_decided(pawl, lambda version: version == liked) == outcome
    eventually(lambda: {visit(pawl)[1] for _ in range(20)} == {liked})
    decision = last_decision(pawl)
    assert f"its approval is {100 * (liked == 'v1')}% in" in decision["reason"]
    assert decision["evidence"]["ratings"]["live"]["mean"] == (liked == "base")


def test_late_and_changed_ratings_count_and_requests_that_name_a_version_do_not(start):
    pawl = start(gate={"canary_share": 0.5})
    offer(pawl)
    for _ in range(10):
        pawl.rate(visit(pawl, model="support@v1")[0], "down")
    replies = dict(visit(pawl) for _ in range(80))
    for reply in replies:
        pawl.rate(reply, score=0.6)
    standing = pawl.admin("/agents/support")["canary"]["ratings"]["canary"]
    assert (standing["count"], standing["mean"]) == (list(replies.values()).count("v1"), pytest.approx(0.6))
    for reply in (reply for reply, version in replies.items() if version == "v1"):
        pawl.rate(reply, "down")
    eventually(lambda: state(pawl) == "rolled_back")


def test_a_version_that_wins_thumbs_by_breaking_a_guardrail_is_refused(start, engine, store_url):
    agent = {"mcp_servers": ["toolbox"], "guardrails": {"max_call_rate": {"lookup": 0.2}}}
    pawl = start(agents={"support": agent}, gate={"canary_share": 0.5}, store={"url": store_url})
    engine.improvises = lambda body: (
        call("lookup", order="7") if body["model"] != MODEL and len(body["messages"]) == 1 else Say("Done.")
    )
    offer(pawl, favoured=True)
    assert rate_until_decided(pawl, lambda version: version == "v1") == "rolled_back"
    decision = last_decision(pawl)
    assert "it broke a guardrail: max_call_rate.lookup is 20.0%" in decision["reason"]
    assert decision["evidence"]["ratings"]["difference"]["low"] > 0  # Thumbs alone would have promoted it.
    assert pawl.admin("/agents/support")["live"] == "base"


def test_errors_roll_it_back_with_no_rating_at_all(pawl, engine):
    engine.improvises = lambda body: Say("Done." if body["model"] == MODEL else "")
    offer(pawl)
    eventually(lambda: visit(pawl) and state(pawl) == "rolled_back")
    assert "replies had errors" in last_decision(pawl)["reason"]


def test_with_few_ratings_a_version_that_is_better_offline_goes_live_at_once(pawl):
    offer(pawl)
    assert (state(pawl), pawl.admin("/agents/support")["live"]) == ("canary", "base")
    offer(pawl, favoured=True)
    assert [state(pawl, name) for name in ("v1", "v2")] == ["candidate", "live"]
    assert pawl.answering() == "v2"


def test_with_enough_ratings_a_successor_waits_for_the_canary(start):
    pawl = start(gate={"quiet_ratings": 0, "canary_share": 0.5})
    offer(pawl, favoured=True)
    assert offer(pawl)["reason"] == "waiting for the canary of v1 to end"
    assert rate_until_decided(pawl, lambda version: version != "base") == "live"
    eventually(lambda: state(pawl, "v2") == "canary")


def test_r1_a_canary_keeps_its_evidence_through_an_edit(start):
    pawl = start()
    offer(pawl)
    pawl.rate(visit(pawl)[0], "up")
    before = pawl.admin("/agents/support")["canary"]
    pawl = start(agents={"support": {"system": "Be short."}})
    pawl.rate(visit(pawl)[0], "up")
    canary = pawl.admin("/agents/support")["canary"]
    assert canary["id"] == before["id"]
    assert canary["ratings"]["canary"]["count"] + canary["ratings"]["live"]["count"] == 2


def test_the_live_version_is_held_to_the_best_earlier_one(pawl):
    offer(pawl, favoured=True)
    for _ in range(100):
        pawl.rate(visit(pawl)[0], "up")
    offer(pawl, favoured=True)

    def dislike_v2():
        reply, version = visit(pawl)
        pawl.rate(reply, "down" if version == "v2" else "up")
        return state(pawl) == "canary"

    eventually(dislike_v2)
    assert "from 100% under v1, so the two now share the traffic" in last_decision(pawl)["reason"]
    assert rate_until_decided(pawl, lambda version: version == "v1") == "live"
    assert state(pawl, "v2") == "rolled_back"


def test_approval_by_hand_and_a_pin_each_hold_a_version_back(start):
    pawl = start(gate={"approve_by_hand": True})
    assert offer(pawl, favoured=True)["reason"] == "waiting for the operator to approve it"
    assert pawl.http.post("/admin/agents/support/promote", json={"canary": True}).json()["canary"]["version"] == "v1"
    # It is better offline and the agent is quiet, but the operator asked for ratings to decide.
    assert pawl.admin("/agents/support")["canary"]["standing"].startswith("it has 0 ratings")

    assert pawl.http.post("/admin/agents/support/pin").json()["canary"] is None

    pawl = start()
    assert offer(pawl, favoured=True)["reason"] == "waiting, since base is pinned"
    pawl.http.post("/admin/agents/support/unpin").raise_for_status()
    eventually(lambda: pawl.answering() == "v2")


def test_each_decision_reaches_the_webhook_signed_and_in_order_after_a_failure(start, monkeypatch, caplog):
    secret, posts, receiver = f"whsec_{base64.b64encode(b'hush').decode()}", [], FastAPI()
    monkeypatch.setenv("PAWL_WEBHOOK_SECRET", secret)
    monkeypatch.setattr("_pawl_gateway.webhook.RETRY_SECONDS", 0)

    @receiver.post("/private-path")
    async def receive(request: Request):
        posts.append((await request.body(), dict(request.headers)))
        return Response(status_code=500 if len(posts) == 1 else 204)

    with running(receiver) as url:
        pawl = start(gate={"webhook": f"{url}/private-path"})
        offer(pawl)
        pawl.http.post("/admin/agents/support/rollback").raise_for_status()
        eventually(lambda: len(posts) == 3)
    assert [json.loads(body)["action"] for body, _ in posts] == ["canary", "canary", "rolled_back"]
    for body, headers in posts:
        pawl.openai.webhooks.verify_signature(body, headers, secret=secret)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        pawl.openai.webhooks.verify_signature(b"{}", headers, secret=secret)
    assert "gate.webhook answered 500" in caplog.text
    assert "private-path" not in caplog.text

"""The routes behind the console: status, search, the review queue and comparisons."""

import json
import time
from random import Random

import pytest

from _pawl_control.status.approval import Approval, trend
from _pawl_core import Step
from _pawl_store import LearnerPresence
from _pawl_store.log import conversation_search
from _pawl_store.log import search as log_search
from tests.support.gateway import publish
from tests.support.records import interaction
from tests.support.scripted import MODEL, Fail, Say, call
from tests.support.wire import user


@pytest.fixture
def pawl(start, store_url):
    return start(store={"url": store_url})


def rate_some(pawl, ups, downs):
    for rating in ["up"] * ups + ["down"] * downs:
        pawl.rate(pawl.ask().id, rating)


def test_intervals_match_newcombes_worked_examples():
    # Newcombe (1998): 81 of 263 is 0.2553 to 0.3662; 56 of 70 less 48 of 80 is 0.0524 to 0.3339.
    def of(ups, count):
        return Approval.of([1] * ups + [0] * (count - ups))

    assert (of(81, 263).low, of(81, 263).high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (of(0, 20).low, of(0, 20).high) == pytest.approx((0, 0.1611), abs=1e-4)
    pairs = [(of(48, 80), of(56, 70)), (of(56, 70), of(48, 80)), (of(48, 80), of(52, 70))]
    assert [trend(*pair) for pair in pairs] == ["rising", "falling", "unclear"]


def test_status_says_whether_it_is_learning(pawl, engine):
    assert pawl.admin("/agents/support/status")["approval"]["trend"] == "unrated"
    rate_some(pawl, 2, 8)
    pawl.ended(publish(pawl.store))
    rate_some(pawl, 8, 1)
    pawl.rate(pawl.openai.responses.create(model="support", input="Hi").id, "up")
    pawl.rate(pawl.ask(model="plain").id, "down")
    engine.will(Fail(400, "No."))
    pawl.post_chat()

    status = pawl.admin("/agents/support/status")
    said = "Approval has risen to 90% under v1 (10 ratings), from 20% under base (10 ratings)."
    assert (status["approval"]["trend"], status["approval"]["summary"]) == ("rising", said)
    periods, rated = status["periods"], [each["approval"] for each in status["periods"] if each["approval"]]
    assert sum(each["requests"] for each in periods) == 21
    assert sum(each["requests"] * (each["failed_share"] or 0) for each in periods) == pytest.approx(1)
    assert sum(each["ratings"] for each in rated) == 20
    assert sum(each["ratings"] * each["mean"] for each in rated) == pytest.approx(11)
    assert [(mark["version"], mark["action"]) for mark in status["marks"]] == [("v1", "promoted")]
    assert pawl.http.get("/admin/agents/support/status?hours=nan").status_code == 400


def test_status_says_what_the_learner_is_doing_or_waiting_for(pawl):
    def learner(**occupation):
        if occupation:
            pawl.store.learners.announce(LearnerPresence("one", ["support"], **occupation), 60)
        state = pawl.admin("/agents/support/status")["learner"]
        return f"{state['state']}: {state['summary']}"

    assert learner().startswith("absent: No learner is running")
    assert learner(due=None) == "waiting: The learner is waiting for new ratings. Its next run can start when you ask."
    rate_some(pawl, 2, 0)
    assert learner(due=time.time() + 600) == "waiting: 2 newly rated replies wait for the next run, in 10 minutes."
    run = pawl.http.post("/admin/agents/support/train").json()["id"]
    assert learner().startswith("queued")
    assert learner(run=run, activity="training") == "working: The learner is training."
    pawl.http.post("/admin/agents/support/pause")
    assert learner(run=None).startswith("paused")
    assert pawl.admin("/agents/plain/status")["learner"]["state"] == "absent"


def test_the_log_is_searched_and_filtered(pawl, engine):
    engine.will(call("lookup", order="é-77"), "Unterwegs.")
    first = pawl.ask("Wo ist meine STRASSE? 100%", user="u1").id
    said = [*user("Wo ist meine STRASSE? 100%"), {"role": "assistant", "content": "Unterwegs."}, *user("Danke")]
    second, third = pawl.ask(said, user="u1").id, pawl.ask('A "quote"\0', user="u2").id
    pawl.rate(first, "down")
    pawl.rate(third, score=0.9)

    def found(**search):
        response = pawl.http.get("/admin/interactions", params=search).raise_for_status()
        return [row["id"] for row in response.json()["data"]]

    assert found(q="straße unterwegs") == found(q="É-77") == found(q="%") == found(rating="down") == [first]
    assert found(q='"quote"') == found(rating="up") == found(user="u2", version="base") == [third]
    assert found(user="u1") == found(conversation=first) == [second, first]
    assert (found(rating="none"), found(q="content"), found(status="failed"), found(version="v1")) == (
        [second],
        [],
        [],
        [],
    )
    assert pawl.admin("/interactions?rating=down")["data"][0]["learning"]["status"] == "waiting"
    assert pawl.http.get("/admin/interactions?rating=great").status_code == 400


def test_paging_a_search_finds_each_match_once(pawl, monkeypatch):
    monkeypatch.setattr(log_search, "MAX_SEARCHED", 7)
    monkeypatch.setattr(log_search, "_BATCH", 3)
    rng = Random(0)
    words = [rng.choice(["hay", "hay", "hay", "needle"]) for _ in range(40)]
    wanted = [reply for word in words if (reply := pawl.ask(word).id) and word == "needle"]
    for limit in (1, 2, 50):
        found, before = [], ""
        while before is not None:
            page = pawl.admin(f"/interactions?q=needle&limit={limit}&before={before}")
            found, before = found + [row["id"] for row in page["data"]], page["next"]
            assert len(page["data"]) <= limit
        assert found == wanted[::-1]


def test_conversations_are_found_by_any_turn_and_keep_their_owners_apart(pawl):
    def ask(text, who, name="chat-1", **headers):
        return pawl.ask(text, user=who, extra_headers={"x-pawl-conversation": name} | headers).id

    ann = [ask("My parcel", "ann"), ask("Well?", "ann", **{"x-pawl-external-id": "m-2"})]
    bob, lone = ask("My card", "Bob"), pawl.ask("Number 7").id
    pawl.ask("My parcel", model="plain")
    pawl.rate(ann[1], "down", comment="Rüde.", user="carl")
    pawl.rate(bob, correction={"tool_calls": [{"function": {"name": "lookup", "arguments": '{"order": "é9"}'}}]})

    def found(**search):
        response = pawl.http.get("/admin/agents/support/conversations", params=search).raise_for_status()
        return [row["id"] for row in response.json()["data"]]

    assert found() == [lone, bob, ann[0]]
    assert found(q="parcel RÜDE", rating="down") == found(q="carl") == found(q="m-2") == found(q=ann[1]) == [ann[1]]
    assert found(q="bob") == found(q="É9") == found(user="Bob") == found(q=bob[-12:]) == [bob]
    assert (found(q="chat-1"), found(q="chat-1", user="ann")) == ([bob, ann[0]], [ann[0]])
    assert found(q="7") == found(rating="none") == [lone]
    assert found(q="function") == found(q="parcel card") == found(version="v1") == found(status="failed") == []
    assert [each["id"] for each in pawl.admin(f"/interactions/{ann[1]}/turns")["data"]] == ann
    spaced = ask("Hello", "di", name="Ticket 42")
    assert found(q="Ticket 42") == [spaced]


def test_paging_conversations_finds_each_once_the_latest_active_first(pawl, monkeypatch):
    monkeypatch.setattr(conversation_search, "MAX_SCANNED", 7)
    monkeypatch.setattr(conversation_search, "_BATCH", 3)
    rng = Random(0)
    turns = [(f"c{rng.randrange(12)}", rng.choice(["hay", "hay", "needle"])) for _ in range(30)]
    for name, word in turns:
        pawl.ask(word, extra_headers={"x-pawl-conversation": name})
    wanted = [name for name in dict(reversed(turns)) if (name, "needle") in turns]
    for limit in (1, 2, 50):
        found, before = [], ""
        while before is not None:
            page = pawl.admin(f"/agents/support/conversations?q=needle&limit={limit}&before={before}")
            found, before = found + [row["conversation"] for row in page["data"]], page["next"]
        assert found == wanted


def test_the_review_queue_has_faults_then_doubts_and_each_request_once(pawl):
    revision = pawl.admin("/agents/support")["revision"]

    def log(name, request, logprobs, **changes):
        step = Step(MODEL, "base", revision, {}, [], [], logprobs=logprobs, content="An answer")
        record = interaction(name, step)
        vars(record).update(
            {"agent": "support", "revision": revision, "status": "completed", "messages": user(request)} | changes
        )
        pawl.store.interactions.add(record)

    log("sure", "a", [-0.1, -0.1])
    log("unsure", "b", [-3, -1])
    time.sleep(0.002)  # A request's name in the store begins with the millisecond.
    log("repeat", "b", [-1, -1])
    log("cut", "c", [-0.01], finish_reason="length")
    log("opted out", "d", [-9], opted_out=True)
    log("outdated", "e", [-9], revision="old")
    pawl.rate(pawl.ask("f").id, "up")
    queue = pawl.admin("/agents/support/review")["data"]
    assert [row["id"] for row in queue] == ["cut", "outdated", "unsure", "sure"]
    assert queue[1]["why"] == "the model's doubt was 9.00 nats a token"


def test_two_versions_are_compared_without_running_a_tool(pawl, engine, tool_calls):
    for text in ("same", "differs", "differs"):
        pawl.ask(text)
    pawl.ask("private", extra_headers={"x-pawl-train": "false"})
    pawl.ended(publish(pawl.store))
    engine.improvises = lambda body: (
        call("lookup", order="1") if body["model"] != MODEL and "differs" in json.dumps(body) else Say("Hello.")
    )
    rows = pawl.http.post("/admin/agents/support/compare", json={"versions": ["base", "v1"]}).json()["data"]
    assert [(row["request"], row["changed"]) for row in rows] == [("differs", True), ("same", False)]
    assert rows[0]["replies"] == [
        {"content": "Hello.", "calls": []},
        {"content": "", "calls": [{"name": "lookup", "arguments": '{"order":"1"}'}]},
    ]
    assert (tool_calls, len(pawl.admin("/interactions")["data"]), engine.requests[-1]["temperature"]) == ([], 4, 0)
    assert pawl.http.post("/admin/agents/support/compare", json={"versions": ["base", "v9"]}).status_code == 404


def test_o13_every_failure_counts_and_reviewers_are_counted_apart(start, engine, store_url, monkeypatch):
    monkeypatch.setattr("_pawl_store.log.trends.MAX_TIMED", 2)
    pawl = start(store={"url": store_url})
    engine.will(Fail(400, "Too odd."))
    pawl.post_chat()
    first, second = pawl.ask().id, pawl.ask().id
    tried = pawl.ask(extra_headers={"x-pawl-conversation": "playground-1"}).id
    pawl.rate(first, "up")
    pawl.rate(second, "down", user="pawl-console")
    pawl.rate(tried, "up", user="pawl-console")
    status = pawl.admin("/agents/support/status?hours=24")
    assert (status["periods"][-1]["failed_share"], status["periods"][-1]["approval"]["mean"]) == (0.25, 1)
    assert [status["approval"]["versions"]["base"]["ratings"], status["approval"]["reviewed"]["ratings"]] == [2, 1]


def test_a_comparison_allows_for_a_thought_and_says_when_neither_version_finished_it(pawl, engine):
    settings = {"chat_template_kwargs": {"enable_thinking": True}}
    pawl.ask("short", extra_body=settings)
    pawl.ask("endless", extra_body=settings)
    pawl.ended(publish(pawl.store))

    def think(body):
        if body["max_tokens"] < 500 or "endless" in json.dumps(body):
            return Say(reasoning="Hmm", finish_reason="length")
        return Say(body["model"], reasoning="Hmm.")

    engine.improvises = think
    rows = pawl.http.post("/admin/agents/support/compare", json={"versions": ["base", "v1"]}).json()["data"]
    assert [(row["request"], row["changed"]) for row in rows] == [("endless", None), ("short", True)]
    assert settings.items() <= engine.requests[-1].items()


@pytest.mark.parametrize("route", ["/interactions", "/agents/support/conversations"])
def test_a_search_ignores_character_width(pawl, route):
    pawl.ask("Other")
    pawl.ask("ﾊﾟｿｺﾝのＶＰＮ")
    assert len(pawl.admin(f"{route}?q=vpn パソコン")["data"]) == 1

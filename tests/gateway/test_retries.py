"""W8: a request that is sent again must not run its tools again."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.records import interaction
from tests.support.scripted import Fail, call
from tests.support.serving import eventually
from tests.support.wire import user

KEY = {"idempotency-key": "k1"}


def test_the_sdk_does_not_retry_a_failure_after_a_tool_ran(pawl, engine, tool_calls):
    engine.will(call("lookup", order="7"), Fail(500, "out of memory"))
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        pawl.openai.with_options(max_retries=2).chat.completions.create(model="support", messages=user("Hi"))
    assert (tool_calls, len(engine.requests)) == (["7"], 2)


def test_the_sdks_retry_after_a_timeout_is_refused_if_a_tool_had_started(pawl, engine, tool_calls):
    pawl.ask(model="plain")
    engine.will(call("stall"), call("stall"))
    with pytest.raises(openai.ConflictError, match="after its tools had run"):
        pawl.openai.with_options(max_retries=2, timeout=2).chat.completions.create(model="support", messages=user("Hi"))
    assert tool_calls == ["stall"]


def test_an_idempotency_key_gives_the_first_reply_again_even_after_a_restart(start, engine, tool_calls, stream):
    pawl = start()
    engine.will(call("lookup", order="7"), "Shipped.")
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: pawl.ask(extra_headers=KEY, stream=stream), range(3)))
    replies.append(start().ask(extra_headers=KEY, stream=stream))
    assert {(reply.id, reply.choices[0].message.content) for reply in replies} == {(replies[0].id, "Shipped.")}
    assert tool_calls == ["7"]


def test_a_keyed_request_may_be_tried_again_only_if_no_tool_ran(pawl, engine):
    engine.will(Fail(500, "busy"), call("lookup", order="7"), Fail(500, "busy"))
    assert [pawl.post_chat(KEY).status_code for _ in range(3)] == [502, 502, 409]


def test_f3_different_requests_that_share_an_id_are_both_logged(pawl):
    ids = {pawl.ask(text, extra_headers=KEY | {"x-request-id": "same"}).id for text in ("One", "Two")}
    assert {each["id"] for each in pawl.admin("/interactions")["data"]} == ids
    assert len(ids) == 2


def test_o5_a_retry_runs_nothing_where_the_gateway_never_saw_the_client_hang_up(start, engine, tool_calls):
    pawl = start(mcp={"call_timeout": 3})
    engine.will(call("stall"))

    def attempt(number):
        return pawl.post_chat({"x-stainless-retry-count": str(number)}).status_code

    with ThreadPoolExecutor() as pool:
        first = pool.submit(attempt, 0)
        eventually(lambda: tool_calls)
        assert (attempt(1), first.result(), attempt(2)) == (409, 200, 409)
    assert tool_calls == ["stall"]


def never_logged(pawl, engine, monkeypatch, **fields):
    """Leaves the store as a gateway does that is killed after a tool ran."""
    engine.will(call("lookup", order="A-7731"), "Shipped.")
    with monkeypatch.context() as patch:
        patch.setattr(pawl.store.interactions, "add_many", lambda entries: 1 / 0)
        assert pawl.post_chat(KEY, **fields).status_code == 500


def test_o12_a_request_whose_gateway_died_runs_once_and_is_logged(start, engine, tool_calls, monkeypatch):
    monkeypatch.setattr("_pawl_gateway.leader._ABSENT_SECONDS", 0)
    never_logged(start(), engine, monkeypatch, user="ann")
    pawl = start()
    refusal = pawl.post_chat(KEY, user="ann")
    assert (refusal.status_code, tool_calls) == (409, ["A-7731"])

    eventually(lambda: pawl.admin("/interactions")["data"])
    (listed,) = pawl.admin("/interactions")["data"]
    record = pawl.record(listed["id"])
    assert (record["status"], record["user"], record["id"] in refusal.text) == ("aborted", "ann", True)
    assert [each["content"] for each in record["steps"][0]["tool_results"]] == ["order A-7731 has shipped"]
    assert pawl.post_chat(KEY, user="ann").status_code == 409


@pytest.mark.parametrize("is_stored", [True, False])
def test_o12_the_draft_of_a_request_obeys_erasure_and_store_false(pawl, engine, monkeypatch, is_stored):
    def is_on_disk():
        return any(b"A-7731" in file.read_bytes() for file in Path(pawl.config.data_dir).glob("pawl.db*"))

    never_logged(pawl, engine, monkeypatch, user="ann", store=is_stored)
    assert is_on_disk() == is_stored
    pawl.http.post("/admin/forget", json={"user": "ann"}).raise_for_status()
    assert not is_on_disk()


def test_a_claim_is_kept_for_a_day(start):
    store = start().store
    for name, hours in (("old", 25), ("recent", 23)):
        store.claims.put(name, "gone", interaction(name))
        store._db.write("update claims set created = created - ? where digest = ?", [3600 * hours, name])
    store = start().store
    eventually(lambda: store.claims.latest("old") is None)
    assert store.claims.latest("recent")["interaction"] == "recent"

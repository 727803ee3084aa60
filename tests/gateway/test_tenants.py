"""A user is known within a key and an agent, and nothing of theirs is shared beyond that."""

import shutil
import sys

import openai
import pytest

from _pawl_store import Key
from tests.support.scripted import call
from tests.support.serving import eventually
from tests.support.wire import user


@pytest.fixture
def shops(start, store_url):
    """Two agents, each with a key of its own and a user 42 who has rated a reply. The client is an admin's."""
    pawl = start(store={"url": store_url})
    secrets = {agent: pawl.store.keys.create(Key(f"{agent}-app", agents=(agent,))) for agent in ("support", "plain")}
    pawl.http.headers["authorization"] = f"Bearer {pawl.store.keys.create(Key('ops', 'admin'))}"
    eventually(lambda: pawl.post_chat({"authorization": "Bearer none"}, model="nobody").status_code == 401)
    pawl.replies = {}
    for agent, secret in secrets.items():
        pawl.openai.api_key = secret
        pawl.replies[agent] = pawl.ask(model=agent, user="42").id
        pawl.rate(pawl.replies[agent], "up", user="42")
    return pawl


@pytest.mark.parametrize("tenant", [{"agent": "support"}, {"key": "support-app"}])
def test_p6_a_mark_and_an_erasure_can_be_held_to_one_tenant(shops, tenant):
    shops.http.post("/admin/raters", json={"user": "42", "standing": "trusted", **tenant}).raise_for_status()
    standings = [shops.store.raters.trust(agent).standing(f"{agent}-app", "42") for agent in ("support", "plain")]
    assert standings == ["trusted", "normal"]

    receipt = shops.http.post("/admin/forget", json={"user": "42", **tenant}).json()
    assert (receipt["interactions"], receipt["ratings"]) == (1, 1)
    assert [row["id"] for row in shops.admin("/interactions")["data"]] == [shops.replies["plain"]]
    assert (len(shops.record(shops.replies["plain"])["feedback"]), shops.store.raters.standings()) == (1, [])


@pytest.mark.parametrize(("route", "fields"), [("raters", {"standing": "blocked"}), ("forget", {})])
def test_p6_an_order_that_would_reach_several_says_so_first(shops, route, fields):
    refusal = shops.http.post(f"/admin/{route}", json={"user": "42", **fields})
    assert refusal.status_code == 409
    assert "agent plain, key plain-app; agent support, key support-app" in refusal.text
    assert (len(shops.admin("/interactions")["data"]), shops.store.raters.standings()) == (2, [])
    shops.http.post(f"/admin/{route}", json={"user": "42", "everywhere": True, **fields}).raise_for_status()
    assert bool(shops.admin("/interactions")["data"]) == bool(shops.store.raters.standings())


def test_p6_an_agent_alone_does_not_pick_between_its_keys(shops):
    shops.openai.api_key = shops.store.keys.create(Key("phone"))
    eventually(lambda: shops.post_chat({"authorization": f"Bearer {shops.openai.api_key}"}).is_success)
    shops.ask(user="42")
    order = {"user": "42", "agent": "support"}
    assert "key phone; agent support, key support-app" in shops.http.post("/admin/forget", json=order).text
    assert shops.http.post("/admin/forget", json=order | {"everywhere": True}).json()["interactions"] == 2


def test_p14_each_key_has_a_prefix_cache_of_its_own(shops, engine):
    shops.ask(model="plain", extra_body={"cache_salt": "guessed"})
    first, second, again = (each["cache_salt"] for each in engine.requests if "cache_salt" in each)
    assert first != second == again != "guessed"


def test_p13_an_external_id_means_the_raters_own_reply(pawl):
    replies = [pawl.ask(user=each, extra_headers={"x-pawl-external-id": "1"}).id for each in ("ann", "bob")]
    pawl.rate("1", correction="Hello, Ann.", user="ann")
    assert [len(pawl.record(each)["feedback"]) for each in replies] == [1, 0]
    with pytest.raises(openai.ConflictError, match="Several agents, keys or users"):
        pawl.rate("1", "up", user="reviewer")


def test_p13_callers_who_differ_only_in_a_forwarded_header_each_rate_their_own(start):
    pawl = start(mcp={"forward": {"toolbox": {"headers": ["x-token"]}}})
    names = {"x-pawl-external-id": "1", "x-pawl-conversation": "7"}
    replies = [pawl.ask(extra_headers=names | {"x-token": each}).id for each in "ab"]
    for target in ({"id": "1"}, {"conversation": "7"}):
        assert pawl.http.post("/v1/feedback", json=target | {"rating": "up"}).status_code == 409
        pawl.http.post("/v1/feedback", json=target | {"rating": "up"}, headers={"x-token": "a"}).raise_for_status()
    assert [len(pawl.record(each)["feedback"]) for each in replies] == [2, 0]
    assert len(pawl.admin(f"/interactions/{replies[0]}/turns")["data"]) == 1


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed; `.ci/run` installs it")
def test_p9_each_conversation_has_a_sandbox_of_its_own(start, engine):
    arguments = ["-m", "pawl_mcp_servers.code", "--backend", "bubblewrap"]
    pawl = start({"code": {"command": sys.executable, "args": arguments}})
    engine.will(call("write_file", path="mine.txt", text="x"), "Saved.")
    pawl.ask("Save it.")

    def listing(messages):
        engine.will(call("shell", command="ls"), "Listed.")
        pawl.ask(messages)
        return engine.requests[-1]["messages"][-1]["content"]

    assert listing(user("List.")) == "It printed nothing."
    assert "mine.txt" in listing([*user("Save it."), {"role": "assistant", "content": "Saved."}, *user("List.")])


def test_a_wider_mark_replaces_narrower_ones_and_is_not_cleared_by_a_narrower_order(pawl):
    def mark(standing, **tenant):
        return pawl.http.post("/admin/raters", json={"user": "u", "standing": standing, **tenant}).status_code

    assert [mark("trusted", agent="support"), mark("blocked"), mark("normal", agent="support")] == [200, 200, 409]
    assert pawl.store.raters.trust("support").standing("anonymous", "u") == "blocked"

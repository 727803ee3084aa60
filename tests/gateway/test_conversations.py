"""Finding a request's parent from its messages alone."""

import threading

import pytest

from _pawl_store import ConversationOwner, HistoryKey
from tests.support.scripted import call
from tests.support.wire import user


def said(text):
    return [{"role": "assistant", "content": text}]


def roles(engine):
    return " ".join(message["role"] for message in engine.requests[-1]["messages"])


def test_hidden_tool_steps_come_back_in_every_later_turn(pawl, engine, stream):
    engine.will(call("lookup", order="1"), "Shipped.\n", call("lookup", order="2"), "That too.")
    first = pawl.ask("One?", stream=stream)
    history = user("One?") + said("Shipped.") + user("Two?")
    second = pawl.ask(history, stream=stream)
    third = pawl.ask(history + said("That too.") + user("Thanks"), stream=stream)

    assert roles(engine) == "system user assistant tool assistant user assistant tool assistant user"
    assert engine.requests[-1]["messages"][:8] == engine.requests[-2]["messages"]
    record = pawl.record(third.id)
    assert (record["parent"], record["conversation"], record["messages"]) == (second.id, first.id, user("Thanks"))


@pytest.mark.parametrize("stranger", [{"user": "other"}, {}, {"user": "owner", "model": "plain"}])
def test_another_user_or_agent_gets_none_of_them(pawl, engine, stranger):
    engine.will(call("lookup", order="private"), "Shipped.")
    pawl.ask("One?", user="owner")
    reply = pawl.ask(user("One?") + said("Shipped.") + user("Two?"), **stranger)
    assert "tool" not in roles(engine)
    assert pawl.record(reply.id)["parent"] is None


def test_an_ambiguous_match_restores_none(pawl, engine):
    for order in "12":
        engine.will(call("lookup", order=order), "Shipped.")
        pawl.ask("One?")
    reply = pawl.ask(user("One?") + said("Shipped.") + user("Two?"))
    assert (roles(engine), pawl.record(reply.id)["parent"]) == ("system user assistant user", None)


def test_a_named_user_who_greets_alike_each_time_continues_the_latest_greeting(pawl, engine):
    for question in ("One?", "Two?", "Three?"):
        engine.will("Hello.")
        first = pawl.ask("Hi", user="ann")
        record = pawl.record(pawl.ask(user("Hi") + said("Hello.") + user(question), user="ann").id)
        assert (record["parent"], record["conversation"]) == (first.id, first.id)


@pytest.mark.parametrize("cause", ["hidden steps", "an opt-out"])
def test_a_named_users_repeat_stays_ambiguous_with(pawl, engine, cause):
    for order in "12":
        engine.will(*[call("lookup", order=order)] * (cause == "hidden steps"), "Shipped.")
        opts_out = cause == "an opt-out" and order == "1"
        pawl.ask("One?", user="ann", extra_headers={"x-pawl-train": "false"} if opts_out else {})
    record = pawl.record(pawl.ask(user("One?") + said("Shipped.") + user("Two?"), user="ann").id)
    assert (record["parent"], record["opted_out"]) == (None, cause == "an opt-out")


def system(text):
    return [{"role": "system", "content": text}]


def results(engine):
    return [each["content"] for each in engine.requests[-1]["messages"] if each["role"] == "tool"]


def test_p2_callers_who_differ_only_in_a_forwarded_header_each_get_their_own(start, engine):
    pawl = start(mcp={"forward": {"toolbox": {"headers": ["x-token"]}}})
    firsts = {}
    for token in "ab":
        engine.will(call("lookup", order=f"of-{token}"), "Welcome back.")
        firsts[token] = pawl.ask("Hi", extra_headers={"x-token": token}).id
    for token, parent in (firsts | {"c": None}).items():
        reply = pawl.ask(user("Hi") + said("Welcome back.") + user("And?"), extra_headers={"x-token": token})
        assert pawl.record(reply.id)["parent"] == parent
        assert [f"of-{token}" in each for each in results(engine)] == [True] * bool(parent)


@pytest.mark.parametrize("caller", [{}, {"user": "u"}, {"extra_headers": {"x-pawl-conversation": "c"}}])
def test_p4_tool_steps_come_back_when_the_date_in_the_system_prompt_changes(pawl, engine, caller):
    engine.will(call("lookup", order="1"), "Shipped.")
    first = pawl.ask(system("It is Monday, 2031-05-19 23:59.") + user("One?"), **caller)
    turn = user("One?") + said("Shipped.") + user("Two?")
    second = pawl.ask(system("It is Tuesday, 2031-05-20 00:01.") + turn, **caller)
    assert (pawl.record(second.id)["parent"], len(results(engine))) == (first.id, 1)


def test_callers_with_no_name_are_told_apart_by_the_rest_of_their_system_prompt(pawl, engine):
    engine.will(call("lookup", order="1"), "Shipped.")
    pawl.ask(system("Customer 17, on 2031-05-19.") + user("One?"))
    pawl.ask(system("Customer 18, on 2031-05-19.") + user("One?") + said("Shipped.") + user("Two?"))
    assert results(engine) == []


def test_a_users_conversation_holds_when_its_oldest_turn_is_trimmed(pawl, engine):
    engine.will("Hello.", call("lookup", order="1"), "Shipped.")
    first = pawl.ask("Hi", user="u")
    pawl.ask(user("Hi") + said("Hello.") + user("One?"), user="u")
    third = pawl.ask(user("One?") + said("Shipped.") + user("Two?"), user="u")
    assert (pawl.record(third.id)["conversation"], len(results(engine))) == (first.id, 1)


@pytest.mark.parametrize(
    "later",
    [
        system("Another prompt.") + user("My secret.") + said("Noted.") + user("And?"),
        said("Noted.") + user("And?"),
        user("My secret."),
    ],
    ids=["system prompt changed", "trimmed", "regenerated"],
)
def test_p3_opting_out_and_erasure_cover_the_rest_of_a_conversation(start, engine, store_url, later):
    pawl, named = start(store={"url": store_url}), {"x-pawl-conversation": "c"}
    engine.will("Noted.")
    secret = pawl.ask("My secret.", user="u", extra_headers=named | {"x-pawl-train": "false"})
    own, others = (pawl.ask(later, user=each, extra_headers=named).id for each in ("u", "another"))
    assert [pawl.record(each)["opted_out"] for each in (own, others)] == [True, False]
    pawl.http.post("/admin/forget", json={"interaction": secret.id}).raise_for_status()
    assert [row["id"] for row in pawl.admin("/interactions")["data"]] == [others]


def test_p3_they_cover_a_history_that_matches_no_reply(start, engine, store_url):
    pawl = start(store={"url": store_url}, mcp={"forward": {"toolbox": {"headers": ["x-token"]}}})
    ann, named = {"x-pawl-user": "ann"}, {"x-pawl-conversation": "c"}
    # The headers of the first turn and of the later ones, and the reply as their history has it.
    cases = {
        "token renewed": (ann | {"x-token": "old"}, ann | {"x-token": "new"}, "Noted."),
        "reply shortened": (ann, ann, "Not"),
        "named late": (ann, ann | named, "Noted."),
        "signed in": (named, named | ann, "Noted."),
        "never named": ({}, {}, "Noted."),
    }
    for case, (first, later, reply) in cases.items():
        engine.will("Noted.", "Yes.")
        history = user(f"My secret: {case}.")
        secret = pawl.ask(system("Page 1") + history, extra_headers=first | {"x-pawl-train": "false"}).id
        history += said(reply) + user("And?")
        second = pawl.ask(system("Page 2") + history, extra_headers=later).id
        third = pawl.ask(system("Page 3") + history + said("Yes.") + user("More."), extra_headers=later).id
        others = pawl.ask(system("Page 2") + history, extra_headers={"x-pawl-user": "bob"}).id
        assert [pawl.record(each)["opted_out"] for each in (second, third)] == [True, True], case
        assert not (first.get("x-pawl-user") and pawl.record(others)["opted_out"]), case
        assert pawl.http.post("/admin/forget", json={"interaction": secret}).json()["interactions"] == 3, case
    assert [row["user"] for row in pawl.admin("/interactions")["data"]] == ["bob"] * len(cases)


def test_an_opt_out_and_an_erasure_spare_others_who_sent_the_same_message(pawl, engine):
    examples, ids = user("An example.") + said("Its answer."), []
    for headers in ({"x-pawl-train": "false"}, {}):
        engine.will("Shipped.")
        ids.append(pawl.ask(examples + user("Track my order."), extra_headers=headers).id)
    later = pawl.ask(examples + user("Track my order.") + said("Shipped.") + user("When?")).id
    assert [pawl.record(each)["opted_out"] for each in (*ids, later)] == [True, False, False]
    assert pawl.http.post("/admin/forget", json={"interaction": ids[0]}).json()["interactions"] == 1


def test_a_named_conversation_goes_on_from_the_latest_try_at_the_same_reply(pawl, engine):
    named = {"x-pawl-conversation": "c"}
    for order in ("first", "second"):
        engine.will(call("lookup", order=order), "Shipped.")
        pawl.ask("One?", extra_headers=named)
    pawl.ask(user("One?") + said("Shipped.") + user("Two?"), extra_headers=named)
    assert ["second" in each for each in results(engine)] == [True]


def test_p16_what_continues_a_deleted_response_is_kept_out_of_training_and_the_reply_says_so(pawl):
    first = pawl.openai.responses.create(model="support", input="My secret.")
    second = pawl.openai.responses.create(model="support", input="And?", previous_response_id=first.id)
    assert "Later turns that hold its text: 1." in pawl.http.delete(f"/v1/responses/{first.id}").json()["note"]
    assert pawl.record(second.id)["opted_out"]


def test_an_opt_out_holds_when_a_token_is_renewed_and_when_its_turn_is_erased(start, engine):
    pawl, later = (
        start(mcp={"forward": {"toolbox": {"headers": ["x-token"]}}}),
        user("Secret.") + said("Done.") + user("?"),
    )
    pawl.ask("Secret.", extra_headers={"x-token": "old", "x-pawl-train": "false"})
    assert pawl.record(pawl.ask(later, extra_headers={"x-token": "new"}).id)["opted_out"]

    named = {"x-pawl-conversation": "c"}
    first = pawl.ask("Secret.", extra_headers=named | {"x-pawl-train": "false"})
    pawl.http.post("/admin/forget", json={"interaction": first.id}).raise_for_status()
    assert pawl.record(pawl.ask(later, extra_headers=named).id)["opted_out"]


def test_forgetting_a_turn_leaves_an_earlier_one_that_said_the_same(pawl, engine):
    history, ids = [], []
    for number, text in enumerate(("Hi", "Yes", "Book it", "Yes", "Thanks")):
        engine.will(f"Reply {number}.")
        ids.append(pawl.ask(history := history + user(text), user="u").id)
        history += said(f"Reply {number}.")
    pawl.http.post("/admin/forget", json={"interaction": ids[3]}).raise_for_status()
    assert [row["id"] for row in pawl.admin("/interactions")["data"]] == ids[2::-1]


def test_no_request_reads_all_of_an_agents_interactions(pawl, monkeypatch):
    db, plans = pawl.store._db, []
    read = db.rows

    def explained(sql, parameters=()):
        if ("opted_out" in sql or "message_hashes" in sql) and threading.current_thread() is threading.main_thread():
            plans.extend(row["detail"] for row in read(f"explain query plan {sql}", parameters))
        return read(sql, parameters)

    monkeypatch.setattr(db, "rows", explained)
    for conversation, named in (("c", None), (None, "id")):
        requester, sought = ConversationOwner("support", "k", "u", conversation, "caller"), HistoryKey("f", "a", named)
        pawl.store.conversations.match(sought, requester, 0)
        pawl.store.conversations.opted_out(requester, [sought], user("Order 7?") + said("Shipped."))
    assert len([each for each in plans if "SEARCH" in each]) == 10
    assert not [each for each in plans if "SCAN" in each or "by_agent" in each]

"""Finding a request's parent from its messages alone."""

import pytest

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

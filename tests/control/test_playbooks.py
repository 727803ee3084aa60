"""What a playbook's search rests on: whose words are whose, and how replies are scored."""

import json
from random import Random
from types import SimpleNamespace

import pytest

from _pawl_control.playbooks import FittedPlaybook, Reply, gate_playbook, likeness
from _pawl_control.playbooks.items import scope_of
from _pawl_control.playbooks.stand_ins import StandIns, shared_words
from _pawl_control.playbooks.tagger import Tagger
from _pawl_core import PlaybookItem


def test_a_word_is_shared_by_three_users_or_by_twelve_conversations_that_name_none():
    said = [("ann", f"talk-{n}", "lupus") for n in range(20)] + [(user, "", "parcel") for user in "abc"]
    said += [(None, f"talk-{n}", "refund" + " smith" * (n > 0)) for n in range(12)]
    said += [(None, f"talk-{n}", "Ingrid needs it.") for n in range(12)]
    assert shared_words(said) & {"lupus", "parcel", "refund", "smith", "ingrid"} == {"parcel", "refund"}


def test_a_stand_in_is_the_same_in_text_keys_and_numbers():
    stand_ins = StandIns({"ann", "4711"}, seed=0)
    _, name, number = stand_ins.text("for Ann 4711").split()
    assert {name, number}.isdisjoint({"Ann", "4711"})
    assert stand_ins.value({"Ann": [4711, "ann", True, 2]}) == {name: [int(number), name.lower(), True, 2]}


TRIPS = [
    ("A window seat from Lima to Oslo", {"seat": "window", "origin": "Lima", "city": "Oslo"}),
    ("An aisle seat to New York, please", {"seat": "aisle", "city": "new york"}),
    ("I fly to Cairo from San Jose", {"city": "Cairo", "origin": "San Jose"}),
    ("Get me to Perth on the third of May", {"city": "Perth", "date": "2031-05-03"}),
    ("Anything from Cape Town will do", {"origin": "Cape Town"}),
    ("Get me to Accra with 2 bags", {"city": "Accra", "bags": 2}),
    ("What is there?", {}),
]


@pytest.mark.parametrize(
    ("request_", "arguments"),
    [
        ("An aisle seat, from St. Ives to Quito!", {"seat": "aisle", "origin": "St. Ives", "city": "Quito"}),
        ("To Lima from Oslo on the third of May", {"city": "Lima", "origin": "Oslo"}),
        ("I fly to Stoke-on-Trent with 12 bags", {"city": "Stoke-on-Trent", "bags": 12}),
        ("I fly to Zu\u0308rich", {"city": "Zu\u0308rich"}),
        *((text, None) for text in ("What is there?", "?!", "Yes", "Actually make it Milan")),
    ],
)
def test_a_tagger_finds_unseen_values_by_the_words_around_them_in_a_request_like_its_own(request_, arguments):
    draft = Tagger(TRIPS).draft(request_)
    assert (draft and draft.arguments) == arguments


def test_only_the_tool_that_fits_best_gets_a_draft():
    tools = [{"type": "function", "function": {"name": name}} for name in ("fly", "post")]
    cases = [TRIPS, [(f"Post a letter to {city}", {"city": city}) for city in ("Oslo", "Lima")]]
    items = [
        PlaybookItem("tagged_1", scope_of(tool), text, json.dumps(arguments), {})
        for tool, own in zip(tools, cases, strict=True)
        for text, arguments in own
    ]
    for request, name in [("I fly to Quito", "fly"), ("Post a letter to Quito", "post")]:
        (shown,) = FittedPlaybook(items).shown_for(request, lambda: tools)
        assert json.dumps({"name": name, "arguments": {"city": "Quito"}}) in shown.text


def test_a_taggers_values_are_separate_stretches_of_the_request():
    tagger, rng = Tagger(TRIPS), Random(0)
    words = [*" ".join(text for text, _ in TRIPS).split(), "^", "$", "İß", "東京", "4711", "\n"]
    found = 0
    for _ in range(200):
        request, end = " ".join(rng.choices(words, k=rng.randint(0, 30))), 0
        for value in map(str, draft.arguments.values() if (draft := tagger.draft(request)) else ()):
            end, found = request.index(value, end) + len(value), found + 1
    assert found > 200


def test_likeness_is_half_for_being_the_same_and_half_the_f1():
    wanted = Reply([("book", {"city": "Oslo", "seats": 2})], "")
    assert likeness(Reply([("book", {"seats": 2, "city": "Oslo"})], ""), wanted) == 1
    # The name and the city are right, of three parts on each side.
    assert likeness(Reply([("book", {"city": "Oslo", "seats": 3})], ""), wanted) == pytest.approx(1 / 3)
    assert likeness(Reply([], "book Oslo"), wanted) == 0


def test_one_users_ratings_skip_no_canary_and_must_pass_cases_hold_a_playbook():
    def gains(*users):
        ratings = (SimpleNamespace(user=user, rater=user) for user in users)
        return [(SimpleNamespace(rating=each, is_trusted=False), 1) for each in ratings]

    assert gate_playbook(gains(*"abcdefgh"), "p0", []).favoured
    alone = gate_playbook(gains(*"aaaaaaaa"), "p0", [])
    assert (alone.verdict, alone.favoured) == ("passed", False)
    assert gate_playbook(gains(*"abcdefgh"), "p0", ["vital"]).verdict == "held"

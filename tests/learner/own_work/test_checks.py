"""The checks on written tasks, and the credit along a recording, on paper."""

import re
from datetime import date, datetime, timedelta
from random import Random

import pytest

from _pawl_core import Step
from _pawl_core.chat import ArgumentSchema, tool_call
from _pawl_core.config import PrivacyConfig
from _pawl_learner.own_work import drafts
from _pawl_learner.rl import Trajectory
from _pawl_learner.rl.recorded_steps import by_step
from _pawl_learner.types import Completion
from _pawl_store import WrittenTask
from pawl_environments import Call
from pawl_environments._rollouts import StepScore
from pawl_environments._tasks import PersonalDetails, Setting, solves

PARAMETERS = {
    "type": "object",
    "properties": {
        "room": {"$ref": "#/$defs/room"},
        "date": {"type": "string"},
        "card_number": {"type": "integer", "maximum": 5000},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "hours": {"type": "integer", "default": 1},
    },
    "required": ["room", "date", "card_number"],
    "$defs": {"room": {"enum": ["west_end", "studio"]}},
}
FUNCTION = {"name": "book_room", "parameters": PARAMETERS}
SETTING = Setting([], [{"type": "function", "function": FUNCTION}])
SEED = drafts.Seed(SETTING, FUNCTION)
RIGHT = {"room": "west_end", "date": "2031-05-04", "card_number": 1234, "note": "Near a window"}


def test_varied_calls_stay_valid_and_cover_the_listed_values():
    calls = [drafts.varied_call(SEED, RIGHT | {"hours": 1}, Random(seed)) for seed in range(30)]
    assert all(map(ArgumentSchema(PARAMETERS).accepts, calls))
    assert {each["room"] for each in calls} == {"west_end", "studio"}
    assert len({each["card_number"] for each in calls}) > 5
    assert len({date.fromisoformat(each["date"]) for each in calls}) > 25
    assert {each.get("hours") for each in calls} == {None, 2, 3}
    assert drafts.varied_call(SEED, {"room": "attic"}, Random(0)) is None


def test_values_that_a_model_copies_from_the_schema_are_varied_and_keep_their_order():
    limited = {"type": "number", "minimum": 2, "maximum": 35}
    seed = drafts.Seed(SETTING, {"name": "f", "parameters": {"properties": {"celsius": limited}}})
    fixed = {"format": "mp3", "year": 2031, "at": "06:30", "day": "2031-02-31"}
    copied = fixed | {
        "bed": "B-12",
        "celsius": 35,
        "low": 10,
        "high": 20,
        "from": "2031-05-04",
        "to": "2031-05-06T09:00",
    }
    calls = [drafts.varied_call(seed, copied, Random(number)) for number in range(30)]
    assert all(len({each[name] for each in calls}) > 10 for name in copied.keys() - fixed)
    for each in calls:
        assert each.items() >= fixed.items()
        assert (re.sub(r"\d", "0", each["bed"]), each["low"] < each["high"], each["celsius"] <= 35) == ("B-00", 1, 1)
        assert datetime.fromisoformat(each["to"]) - datetime.fromisoformat(each["from"]) == timedelta(2, hours=9)


def test_a_request_is_polite_or_terse_and_may_put_its_date_in_words():
    asked = [drafts.request_prompt(SEED, RIGHT, Random(seed)).messages[-1]["content"] for seed in range(30)]
    assert {"Begin with" in each for each in asked} == {True, False}
    dates = {re.search(r'"([^"]*)" \(date\)', each)[1] for each in asked}
    assert dates == {"2031-05-04", "4 May 2031", "May 4, 2031"}
    assert all(drafts.why_unfit(SEED, RIGHT, f"west end, {each}, 1234, near a window") is None for each in dates)


def test_only_what_cannot_be_guessed_is_left_for_the_agent_to_ask():
    left_out = {tuple(sorted(RIGHT.keys() - drafts.with_a_gap(SEED, RIGHT, Random(seed)))) for seed in range(30)}
    assert left_out == {("date",), ("card_number",), tuple(sorted(RIGHT))}
    guessable = RIGHT | {"date": "today", "card_number": "the usual"}
    assert drafts.with_a_gap(SEED, guessable, Random(0)) == guessable

    assert drafts.why_unfit(SEED, {"date": "2031-05-04"}, "Book a room on 4 May 2031.") is None
    assert "was to leave out" in drafts.why_unfit(SEED, {"date": "2031-05-04"}, "Book on 4 May 2031, card 77.")


@pytest.mark.parametrize("parameters", [None, {"properties": 3, "required": 4}, {"properties": {"a": True}}])
def test_a_clients_odd_schema_raises_nothing(parameters):
    seed = drafts.Seed(SETTING, {"name": "f", "parameters": parameters}, names=["a"])
    prompt = drafts.call_prompt(seed, Random(0))
    assert (prompt and prompt.schema["required"]) in (None, ["a"])
    assert drafts.varied_call(seed, {"a": "b"}, Random(0)) == {"a": "b"}


@pytest.mark.parametrize(
    ("request_", "fault"),
    [
        ("Book the West End room on 2031-05-04, near a window. Card 1234.", None),
        ("Book the West End room on 2031-05-04, near a window. Card 12345.", "lacks a value"),
        ("Book the West End room on May 4th, 2031, near a window. Card 1234.", None),
        ("Book the West End room on 4 May 2031, near a window. Card 1234.", None),
        ("Book the West End room on 14 May 2031, near a window. Card 1234.", "lacks a value"),
        ("Book the West End room on May 4, near a window. Card 1234.", "lacks a value"),
        ("Book the West End room on 05/04/2031, near a window. Card 1234.", "lacks a value"),
        ("Book a room on 2031-05-04, near a window. Card 1234.", "lacks a value"),
        ("book_room west_end 2031-05-04 near a window 1234", "names the tool"),
        ("[private] wants west_end on 2031-05-04, near a window. Card 1234.", "garbled"),
    ],
)
def test_a_request_must_state_every_value(request_, fault):
    reason = drafts.why_unfit(SEED, RIGHT, request_)
    assert fault in reason if fault else reason is None


@pytest.mark.parametrize(("time", "lacking"), [("at 9:30", []), ("at 9:30 PM", ["at"]), ("at 19:30", ["at"])])
def test_a_date_in_words_needs_its_time_too(time, lacking):
    assert drafts.unstated(f"On Dec. 10, 2031 {time}.", {"at": "2031-12-10T09:30:00"}) == lacking


@pytest.mark.parametrize(
    ("calls", "passes"),
    [
        ([("book_room", {})], True),
        ([("book_room", {"card_number": "1234", "hours": 1, "note": "near a window."})], True),
        ([("listRooms", {}), ("greet", {}), ("book_room", {})], True),
        ([], False),
        ([("book_room", {"hours": 2})], False),
        ([("book_room", {"room": "WEST_END"})], False),
        ([("book_room", {"room": "studio"}), ("book_room", {})], False),
        ([("book_room", {}), ("forget_card", {})], False),
    ],
)
def test_only_the_call_that_was_asked_for_solves_a_task(calls, passes):
    task = WrittenTask("t", "a", 0, "m", "train", "", "book_room", RIGHT, free_tools=["greet"])
    assert solves(task, SETTING, [Call(name, RIGHT | changes, "", False) for name, changes in calls], "") is passes


@pytest.mark.parametrize(
    ("system", "calls", "answer", "passes"),
    [
        ("", [], "Which card?", True),
        ("", [("list_cards", {}, "1234 and 4321")], "Please tell me which card.", True),
        ("", [], "It is booked.", False),
        ("", [], "", False),
        ("", [("book_room", RIGHT, "Booked.")], "Anything else?", False),
        ("", [("book_room", {"room": "west_end"}, "Error")], "Which card?", False),
        ("Use card 1234.", [("book_room", RIGHT, "")], "", True),
        ("", [("list_cards", {}, "1234"), ("book_room", RIGHT, "")], "", True),
        ("", [("get_card", {"number": 1234}, "1234 is valid"), ("book_room", RIGHT, "")], "", False),
        ("", [("book_room", RIGHT, ""), ("list_cards", {}, "1234")], "", False),
    ],
)
def test_an_incomplete_request_is_solved_by_asking_or_looking_up_and_not_by_guessing(system, calls, answer, passes):
    stated = {name: value for name, value in RIGHT.items() if name != "card_number"}
    task = WrittenTask("t", "a", 0, "m", "train", "", "book_room", stated, incomplete=True)
    setting = Setting([{"role": "system", "content": system}], SETTING.tools)
    assert solves(task, setting, [Call(*each, False) for each in calls], answer) is passes


@pytest.mark.parametrize(
    ("content", "arguments", "repeats"),
    [
        ("It is on its way, Ann Lee.", "{}", True),
        ("", '{"to": "ann@example.com"}', True),
        ("", '{"to": "Ann Lee", "cc": "made.up@example.com"}', False),
        ("Your parcel is on its way.", "{}", False),
    ],
)
def test_an_episode_that_repeats_a_users_details_is_found(content, arguments, repeats):
    step = Step("m", "base", "", {}, [], [], content=content, tool_calls=[tool_call("c", "send", arguments)])
    assert PersonalDetails(PrivacyConfig()).repeated(step, "Ann Lee, ann@example.com, wants her parcel") is repeats


def test_a_step_earns_its_discounted_return_up_to_the_next_wrong_one():
    def episode(*scores):
        steps = [Completion([at], [at] * (at + 1)) for at in range(len(scores))]
        logprobs = [-float(at) for step in steps for at in step.tokens]
        return Trajectory(steps, logprobs, 0.5, False, step_scores=[StepScore(*each) for each in scores])

    # The second makes two recorded calls in one step.
    groups = by_step([episode((0, 1), (1, 1), (2, 1), (3, 0)), episode((0, 0), (2, 1), (3, 0.5))])
    assert [[each.reward for each in group] for group in groups] == [[1.75, 0], [1.5], [1, 1.25], [0, 0.5]]
    assert [(each.behaviour_logprobs, each.passed) for each in groups[3]] == [([-3] * 4, False), ([-2] * 3, False)]

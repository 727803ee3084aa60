"""Groups of problems: on planted ones, on noise, and through a real gateway."""

from random import Random

import pytest

from _pawl_control.problems import Problems
from _pawl_control.problems.words import Bag, chance_of, word_groups
from _pawl_core import CONSOLE_USER
from _pawl_core.config import Config
from tests.gateway.test_keys import new_key
from tests.support.problems import TOOLS, calling, filler, log, plant
from tests.support.records import opened
from tests.support.scripted import Fail, Say, call
from tests.support.wire import user

PROBLEMS = "/agents/support/problems"
FRAUD = 'Corrections change the argument desk of route from "cards" to "fraud"'
CUT_OFF = "The reply was cut off at its limit"
UP, DOWN = {"rating": "up"}, {"rating": "down"}


@pytest.fixture
def store(tmp_path):
    with opened(tmp_path) as store:
        yield store


def groups(store):
    return {each["title"]: each for each in Problems(Config(), store, "support").describe()["data"]}


def test_fishers_test():
    # Of the 70 ways to choose 4 cups of 8, 1 has all four right and 16 have three.
    assert [chance_of(hits, 4, 4 - hits, 4) for hits in (4, 3, 0)] == pytest.approx([1 / 70, 17 / 70, 1])


def test_random_thumbs_give_no_groups_of_words_and_a_planted_word_gives_one():
    rng, alarms = Random(0), 0
    for _ in range(100):
        size, rate = rng.choice([20, 100, 400]), rng.uniform(0.1, 0.6)
        vocabulary = [str(number) for number in range(rng.choice([30, 500]))]
        sides = [], []
        for number in range(size):
            sides[rng.random() > rate].append(Bag(number % 20, frozenset(rng.sample(vocabulary, 8))))
        alarms += bool(list(word_groups(*sides, 3)))
        planted = [Bag(number, frozenset(["planted", *rng.sample(vocabulary, 8)])) for number in range(40)]
        assert size == 20 or next(word_groups(sides[0] + planted, sides[1], 3)) == ["planted"]
    assert alarms <= 1


@pytest.mark.parametrize("seed", range(2))
def test_planted_problems_are_found_and_nothing_else(store, seed):
    plant(store, Random(seed), 200, ("v1", "v2", "base"))  # The live version comes last.
    found = groups(store)
    trends = {
        FRAUD: "shrinking",
        "The tool route failed: no account … in region …": "growing",
    }
    assert found.keys() == trends.keys() | {
        "Requests that mention “mortgage”, often with “overpayment”",
        "Comments that mention “wordy”",
        "Corrections add the argument note to route",
        CUT_OFF,
        "The rest, which have nothing in common so far",
    }
    assert {title: found[title]["trend"] for title in trends} == trends
    assert [each["among"] for each in found[CUT_OFF]["by_version"]] == [200] * 3
    assert found[FRAUD]["lesson"] == {
        "text": 'When you call route, set desk to "fraud", not "cards".',
        "request": "card stolen",
    }


def test_random_thumbs_on_long_conversations_give_no_group(store):
    rng = Random(0)
    with store.transaction():
        for number in range(60):
            topic, said = filler(rng, 3), rng.choice([UP, DOWN]) | {"comment": filler(rng, 2)}
            for _ in range(rng.choice([1, 12])):
                log(store, topic, said, user=f"user-{number % 9}", conversation=str(number))
    assert [each["kind"] for each in groups(store).values()] == ["other"]


@pytest.mark.parametrize(
    ("made", "correction", "title"),
    [
        (calling(desk="cards"), "It is for Fraud.", FRAUD),
        (calling(account="1"), calling(account="Ann's"), "Corrections change the argument account of route"),
        (calling(desk="cards"), calling(desk="Ann's"), "Corrections change the argument desk of route"),
        (calling(note="x"), calling(), "Corrections remove the argument note from route"),
        (calling(), calling("escalate"), "Corrections call escalate, where the agent called route"),
        (None, calling(), "Corrections add a call of route"),
        (None, "Good morning.", "Corrections reword the answer"),
    ],
)
def test_what_a_correction_changed(store, made, correction, title):
    for _ in range(3):
        log(store, "Hi", {"correction": correction}, calls=made)
    assert list(groups(store)) == [title]


def test_a_share_is_of_conversations_and_one_users_burst_is_no_trend(store):
    with store.transaction():
        for version in ("v1", "base"):
            for number in range(100):
                log(store, "Hi", version=version, user=f"user-{number % 10}")
        for _ in range(25):
            log(store, "Hi", user="user-0", finish_reason="length")
            log(store, "Hi", user="user-0", finish_reason="length", pinned=True)
        for name in "abc":
            log(store, "Hi", UP, user="user-1", conversation=name, version="v1", answer="")
            log(store, "Hi", user="user-1", conversation=name, version="v1", answer="")
            log(store, "Hi", {"correction": "Hello.", "user": CONSOLE_USER})
    found = groups(store)
    cut_off, (before, now) = found[CUT_OFF], found[CUT_OFF]["by_version"]
    assert (cut_off["conversations"], now["conversations"], now["among"], before["share"]) == (50, 25, 128, 0)
    assert (cut_off["trend"], now["high"] > 0.5) == ("unclear", True)
    assert found["The reply was empty"]["conversations"] == 3
    assert [each["conversations"] for each in found["Corrections reword the answer"]["by_version"]] == [0]


def test_no_title_or_draft_has_a_name_a_secret_or_one_persons_words(store):
    rng, wrong = Random(0), {"correction": calling(desk="fraud")}
    with store.transaction():
        for number in range(60):
            log(store, filler(rng), UP, user=f"user-{number}")
        for number in range(20):
            log(store, "my gout", wrong, user="ann", calls=calling(desk="cards"))
            request = "it was stolen from Zed, see help@bigbank.example"
            log(store, request, wrong, user=f"user-{number}", calls=calling(desk="cards"))
        for name in ("Ann Lee", "Bo Hu", "Cy Oh"):
            log(store, "Hi", calls=calling(account=name), error=f"Error: {name} ({name[0]}@b.example) is unknown")
    found = groups(store)
    assert found[FRAUD]["lesson"]["request"] == "stolen"
    assert "gout" not in " ".join(found)
    assert "The tool route failed: … ([private]) is unknown" in found


def test_other_scripts_are_grouped_and_a_draft_says_how_much_of_its_group_it_covers(store):
    rng, wrong, calls = Random(0), {"correction": calling(desk="fraud")}, calling(desk="cards")
    with store.transaction():
        for number in range(60):
            log(store, filler(rng), UP, user=f"user-{number}")
        for number in range(20):
            for request in ("stolen", "盗まれました"):
                log(store, request, wrong, user=f"user-{number}", calls=calls)
            log(store, "किराया", DOWN, user=f"user-{number}")
        for room in "松竹梅":
            log(store, "Hi", calls=calling(note=room), error=f"Error: 会議室{room}は予約済みです")
    found = groups(store)
    assert (found[FRAUD]["lesson"]["request"], found[FRAUD]["lesson_covers"]) == ("stolen", 0.5)
    assert {"Requests that mention “किराया”", "The tool route failed: 会議室…は予約済みです"} <= found.keys()


def test_the_route_reads_real_traffic_and_obeys_opt_outs_blocks_and_erasure(start, engine, store_url):
    pawl = start(store={"url": store_url})
    engine.improvises = lambda body: (
        Fail(400, "the prompt has 9000 tokens")
        if "long" in str(body["messages"])
        else Say("Routed.")
        if body["messages"][-1]["role"] == "tool"
        else call("route", desk="cards")
    )

    def corrected(name, **fields):
        """The client runs the tool, so the request is not in the interaction that is rated."""
        messages = user([{"type": "text", "text": f"From {name}: {'é' * 3000}"}])
        said = pawl.ask(messages, tools=TOOLS, user=name, **fields).choices[0].message
        messages += [said.model_dump(), {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "ok"}]
        pawl.rate(pawl.ask(messages, tools=TOOLS, user=name, **fields).id, correction="Sent.")

    def sizes():
        return {each["kind"]: each["conversations"] for each in pawl.admin(PROBLEMS)["data"]}

    for name in ("ann", "bo", "cy", "di", "ed"):
        corrected(name)
    corrected("shy", extra_headers={"x-pawl-train": "false"})
    for headers in (None, None, None, {"x-pawl-train": "false"}):
        pawl.post_chat(headers, messages=user("A long one"))
    assert sizes() == {"wording": 5, "failed": 3}
    assert pawl.admin(PROBLEMS)["data"][0]["examples"][0]["request"].startswith("From ed: éé")
    assert pawl.admin("/agents/plain/problems")["data"] == []
    pawl.store.raters.set_standing("user", "di", "blocked")
    pawl.http.post("/admin/forget", json={"user": "ed"}).raise_for_status()
    assert sizes() == {"wording": 3, "failed": 3}
    assert "From ed" not in str(pawl.admin(PROBLEMS))


def test_an_agent_that_runs_out_of_steps_is_not_told_to_be_brief(start, engine):
    pawl = start()
    engine.improvises = lambda _: call("route", desk="cards")
    assert {pawl.ask().choices[0].finish_reason for _ in range(3)} == {"length"}
    assert {each["kind"] for each in pawl.admin(PROBLEMS)["data"]} == {"out_of_steps", "tool_error"}


def test_an_admin_of_the_agent_freezes_and_practises_a_group(start):
    pawl = start(agents={"support": {"practice": {"own_work": True}}, "plain": {}})
    pawl.ask()
    wrong = {"correction": calling(desk="fraud")}
    ids = {log(pawl.store, f"Stolen {n}", wrong, calls=calling(desk="cards")) for n in range(4)}
    log(pawl.store, "Not of the group", UP)
    at = f"/admin{PROBLEMS}/{pawl.admin(PROBLEMS)['data'][0]['id']}"

    assert pawl.http.post(f"{at}/practise").json()["marked"] == 4
    assert set(pawl.store.own_work.marked("support")) == ids
    assert pawl.http.post(f"{at}/freeze").json()["name"] == "problem-1"
    assert pawl.store.frozen_sets.cases("support", "problem-1").keys() == ids
    again = pawl.http.post(f"{at}/freeze")
    assert (again.status_code, "4 left out: its conversation is in the frozen set" in again.text) == (409, True)
    elsewhere = at.replace("support", "plain")
    assert pawl.http.post(f"{elsewhere}/freeze").status_code == 404
    assert "agents.plain.practice.own_work" in pawl.http.post(f"{elsewhere}/practise").text

    keys = new_key(pawl, "looker", "--role", "reader"), new_key(pawl, "other", "--role", "admin", "--agent", "plain")
    statuses = [
        pawl.http.request(method, path, headers=key).status_code
        for key in keys
        for method, path in (("GET", f"/admin{PROBLEMS}"), ("POST", f"{at}/freeze"), ("POST", f"{at}/practise"))
    ]
    assert statuses == [200, 403, 403, 403, 403, 403]

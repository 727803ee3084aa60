"""The store's contract, on SQLite and on Postgres."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import psycopg
import pytest

from _pawl_control.release import commands as control
from _pawl_core import Step, ToolResult, VersionState
from _pawl_store import EVERYWHERE, GatewayPresence, LeaseLostError, Replayable
from tests.support.records import interaction, listed, opened, opinion, trained


@pytest.fixture
def another(tmp_path, store_url):
    """Opens the store again, as another process would."""
    return lambda **settings: opened(tmp_path, store_url, **settings)


@pytest.fixture
def store(another):
    with another() as store:
        yield store


def together(another, work, count=6):
    def run(number):
        with another() as store:
            return work(store, number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_what_is_logged_comes_back_the_same(store):
    rng = Random(0)
    shared = [rng.randrange(2**31) for _ in range(200)]

    def text():
        return "".join(rng.choices(["\0", "\x01", "0", "1", "é🙂", "'; --", "%s", "?", ":a", "\\"], k=rng.randrange(6)))

    for number in range(50):
        messages = [{"role": "user", "content": text()} for _ in range(rng.randrange(4))]
        step = Step("m", "v1", "r", {"seed": number}, messages, [], constrained=bool(number % 2), content=text())
        step.prompt_token_ids = shared[: rng.choice([0, 1, 63, 64, 65, 127, 128, 200])] + [number] * rng.randrange(3)
        step.token_ids, step.logprobs = [number, 0], [-0.5, -9999.0]
        step.tool_results = [ToolResult("c", "t", text(), True, 0.1)]
        record = replace(interaction(str(number), step, step), user=text(), created=1.8e9 + number / 7)
        store.interactions.add(record)
        assert store.interactions.get(str(number)) == record
    assert [row["id"] for row in listed(store, "a", "11", 3)] == ["10", "1", "0"]


def test_a_shared_prompt_is_stored_once(store):
    system = {"role": "system", "content": "rule " * 4000}
    for number in range(20):
        step = Step("m", "base", "r", {}, [system, {"role": "user", "content": str(number)}], [])
        step.prompt_token_ids = [*range(40_000), number]
        store.interactions.add(interaction(str(number), step))
    # 20,000 bytes of text and 160,000 of tokens, and then each prompt's own last 65 tokens and last message.
    assert 185_000 < store._db.rows("select sum(length(data)) as size from links")[0]["size"] < 186_000


def test_a_long_last_message_is_stored_once_too(store):
    for number in range(3):
        step = Step("m", "base", "r", {}, [{"role": "user", "content": "page " * 4000}], [])
        store.interactions.add(interaction(str(number), step))
        time.sleep(0.002)  # A short link's name would have the millisecond in it.
    assert store._db.rows("select sum(length(data)) as size from links")[0]["size"] < 20_200


def test_a_commit_of_short_prompts_writes_few_pages_of_a_large_store(tmp_path):
    def group(numbers):
        for number in numbers:
            messages = [{"role": "system", "content": "rule"}, {"role": "user", "content": str(number)}]
            step = Step("m", "base", "r", {}, messages, [], prompt_token_ids=[*range(200), number])
            yield replace(interaction(f"{number:09}", step), messages=messages), None

    with opened(tmp_path, "") as store:
        store.interactions.add_many(list(group(range(10_000))))
        store._db.rows("pragma wal_checkpoint(truncate)")
        store.interactions.add_many(list(group(range(10_000, 10_064))))
        # Filed by hash, each would write a page in four indexes.
        assert store._db.rows("pragma wal_checkpoint")[0]["log"] < 100


def test_writers_of_the_same_links_in_another_order_lose_nothing(another, store):
    def write(store, number):
        for turn in range(20):
            first, second = ([{"turn": turn, "part": part}, {}] for part in (number % 2, 1 - number % 2))
            store.interactions.add(interaction(f"{number}-{turn}", Step("m", "base", "r", {}, first, second)))

    together(another, write)
    assert len(listed(store)) == 120


def test_a_raters_post_replaces_their_last_even_from_several_processes(another, store):
    long_name = Random(0).randbytes(9000).hex()
    together(
        another, lambda store, _: [store.feedback.put(opinion("i", user, score=0.5)) for user in (None, long_name)]
    )
    store.feedback.put(opinion("i", comment="a\0b", correction={"content": "c"}))
    assert store.feedback.of("i") == [
        opinion("i", long_name, score=0.5),
        opinion("i", comment="a\0b", correction={"content": "c"}),
    ]


def test_a_rating_that_only_a_rejected_version_was_trained_on_says_so_until_another_learns_it(store):
    store.interactions.add(interaction("i"))
    store.feedback.put(opinion("i", rating="up"))
    run = trained(store, "i", state=VersionState.REJECTED).run
    store.training_queue.mark_consumed(run, {"i": 1}, {"i": "the gate rejected v1"}, {"i"}, {})
    expected = {"status": "rejected", "run": run, "reason": "the gate rejected v1", "versions": []}
    assert store.training_queue.outcome("i") == expected
    trained(store, "i")
    assert store.training_queue.outcome("i") == expected | {"status": "learned", "reason": None, "versions": ["v2"]}


def test_ratings_become_replayable_once_a_run_has_seen_them(store):
    for name in "ijk":
        store.interactions.add(interaction(name))
    for each in (opinion("i", rating="up"), opinion("i", "u", score=0.5), opinion("j", comment="Hm.")):
        store.feedback.put(each)
    assert (store.training_queue.backlog("a"), list(store.training_queue.new("a", 1))) == (2, ["j"])
    version = trained(store, "i")
    assert (store.training_queue.backlog("a"), store.training_queue.replayable("a", 10)) == (
        0,
        [Replayable("i", 0.75, 1)],
    )
    assert [store.training_queue.outcome(name)["status"] for name in "ijk"] == ["learned", "skipped", "unrated"]
    store.registry.record_probe_failed(version, "no")
    assert (store.training_queue.backlog("a"), store.runs.get(version.run).status) == (2, "failed")


def test_a_replayable_rating_says_whether_it_has_a_correction(store):
    for name, fields in {"i": {"rating": "down"}, "j": {"correction": "Better."}}.items():
        store.interactions.add(interaction(name))
        store.feedback.put(opinion(name, **fields))
    trained(store, "i", "j")
    assert store.training_queue.replayable("a", 10) == [Replayable("i", 0, 1, False), Replayable("j", 0, 1, True)]


def test_feedback_posted_during_a_run_stays_new(store):
    store.interactions.add(interaction("i"))
    store.feedback.put(opinion("i", rating="up"))
    seen = store.training_queue.new("a", 10)
    store.feedback.put(opinion("i", rating="down"))
    store.training_queue.mark_consumed("run", seen, {}, {"i"}, {})
    assert (store.training_queue.backlog("a"), store.training_queue.replayable("a", 10)) == (1, [])


@pytest.mark.parametrize("how", ["taken back", "erased"])
def test_withdrawing_a_rating_requeues_the_other_ratings_of_its_interaction(store, how):
    for name in "ij":
        store.interactions.add(interaction(name))
        store.feedback.put(opinion(name, "stays", rating="up"))
    store.feedback.put(opinion("i", "goes", rating="down"))
    trained(store, "i", "j")
    if how == "erased":
        assert store.erasure.forget_user("goes", EVERYWHERE, 0)["ratings"] == 1
    else:
        assert store.feedback.withdraw("i", "anonymous", "goes", None) == [3]
    assert [each.user for each in store.feedback.of("i")] == ["stays"]
    assert list(store.training_queue.new("a", 10)) == ["i"]
    assert store.training_queue.replayable("a", 10) == [Replayable("j", 1, 1)]


def test_a_pair_expires_with_its_rejected_reply_and_its_rater_can_still_be_forgotten(store):
    store.interactions.add(interaction("i"))
    store.interactions.add(replace(interaction("j"), created=2.0))
    store.feedback.prefer(opinion("j", "ann"), ["i"])
    version = trained(store, "i", "j")
    assert (store.training_queue.replayable_pairs("a", 10), store.training_queue.replayable("a", 10)) == (["j"], [])
    assert [each.part for each in store.ratings.preferences("j")] == ["i"]
    assert (store.erasure.expire(1.0), store.feedback.of("j")) == (1, [])
    store.erasure.forget_user("ann", EVERYWHERE, 5.0)
    assert store.registry.version("a", version.name).erase_by == 5.0


def test_versions_go_live_and_roll_back(store):
    registry = store.registry
    for _ in range(2):
        registry.describe("a", {"system": "", "tools": []})
        version = trained(store)
        assert store.runs.get(version.run).status == "running"
        registry.record_probe_passed(version)
        assert store.runs.newest("a", 1)[0].status == "done"
    control.roll_back(store, "a", control.previous(store, "a"), "")
    assert {each.name: each.state for each in registry.versions("a")} == {"v1": "live", "v2": "rolled_back"}
    assert (registry.state("a").head, control.previous(store, "a")) == ("v1", "base")


def test_another_base_model_sees_none_of_the_versions_and_changes_none(another, store):
    store.registry.adopt_base_model("a")
    store.registry.record_probe_passed(trained(store))
    with another(model="newer") as newer:
        assert (newer.registry.state("a").live, newer.registry.state("a").head) == ("base", "base")
        assert [newer.registry.adopt_base_model("a") for _ in range(2)] == [True, False]
    assert store.registry.state("a").live == "v1"


def test_of_several_learners_exactly_one_gets_an_agent(another, store):
    together(another, lambda store, _: store.runs.request("a", "request"))
    assert len(store.runs.newest("a", 10)) == 1
    (lease,) = filter(None, together(another, lambda store, _: store.runs.take(["a", "b"], 60)))
    later, other = store.runs.request("a", "request"), store.runs.request("b", "request")
    assert store.runs.take(["a"], 60) is None
    assert store.runs.take(["a", "b"], 60).run.id == other.id
    store.runs.finish(lease, "skipped")
    assert store.runs.take(["a"], 60).run.id == later.id
    assert len(set(together(another, lambda store, _: store.registry.reserve_name("a")))) == 6


def test_a_lapsed_lease_can_neither_be_renewed_nor_end_its_run(store):
    store.runs.request("a", "request")
    lapsed = store.runs.take(["a"], 0)
    with pytest.raises(LeaseLostError):
        store.runs.renew(lapsed)
    held = store.runs.take(["a"], 60)
    with pytest.raises(LeaseLostError):
        store.runs.finish(lapsed, "done")
    store.runs.release(lapsed)
    store.runs.renew(held)
    assert (held.run.id, store.runs.take(["a"], 60)) == (lapsed.run.id, None)


def test_gateways_are_listed_oldest_first_while_they_keep_announcing(store):
    first, second, silent = (GatewayPresence(name, "pool", {}, [], {}, {}) for name in "zyx")
    for presence, seconds in [(silent, 0), (first, 60), (second, 60), (first := replace(first, busy=["v"]), 60)]:
        store.gateways.announce(presence, seconds)
    assert store.gateways.present() == [first, second]
    store.gateways.leave(first.id)
    assert store.gateways.present() == [second]


def test_a_transaction_that_fails_leaves_nothing(store):
    def fail_halfway():
        with store.transaction():
            store.interactions.add(interaction("i"))
            store.interactions.add(interaction("i"))

    with pytest.raises((sqlite3.IntegrityError, psycopg.IntegrityError)):
        fail_halfway()
    assert store.interactions.get("i") is None


def test_processes_that_start_together_share_one_schema_and_secret(another):
    assert len(set(together(another, lambda store, _: store.id_secret))) == 1

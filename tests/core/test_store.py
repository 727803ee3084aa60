import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest

from pawl_core._errors import PawlError
from pawl_core._records import Feedback, Interaction, Step, ToolResult
from pawl_core._store import Store


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield store


def interaction(name, *steps):
    return Interaction(name, 0.0, "a", "base", "r", "anonymous", None, name, steps=list(steps))


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "pawl.db")) as connection, connection:
        return connection.execute(statement).fetchall()


def test_what_is_logged_comes_back_the_same(store):
    rng = Random(0)
    shared = [rng.randrange(2**31) for _ in range(200)]
    for number in range(50):
        messages = [{"role": "user", "content": rng.choice(["", "é\0🙂", "'; --"])} for _ in range(rng.randrange(4))]
        step = Step("m", "v1", "r", {"seed": number}, messages, [], constrained=bool(number % 2))
        step.prompt_token_ids = shared[: rng.choice([0, 1, 63, 64, 65, 128, 200])] + [number] * rng.randrange(3)
        step.token_ids, step.logprobs = [number, 0], [-0.5, -9999.0]
        step.tool_results = [ToolResult("c", "t", "\0", True, 0.1)]
        record = interaction(str(number), step, step)
        store.interactions.add(record)
        assert store.interactions.get(str(number)) == record


def test_a_shared_prompt_is_stored_once(store, tmp_path):
    system = {"role": "system", "content": "rule " * 4000}
    for number in range(100):
        step = Step("m", "base", "r", {}, [system, {"role": "user", "content": str(number)}], [])
        step.prompt_token_ids = [*range(5000), number]
        store.interactions.add(interaction(str(number), step))
    ((stored,),) = sql(tmp_path, "select sum(length(data)) from links")
    assert 40_000 < stored < 50_000


def test_feedback_posted_during_a_run_stays_new(store):
    store.interactions.add(interaction("i"))
    store.feedback.put(Feedback("i", "anonymous", None, 0.0, rating="up"))
    seen = store.ratings.new("a", 10)
    store.feedback.put(Feedback("i", "anonymous", None, 1.0, rating="down"))
    store.ratings.settle("run", seen, {}, {"i"})
    assert (store.ratings.backlog("a"), store.ratings.replayable("a", "r", 10)) == (1, [])


def test_a_transaction_that_fails_leaves_nothing(store):
    def fail_halfway():
        with store.transaction():
            store.interactions.add(interaction("i"))
            store.interactions.add(interaction("i"))

    with pytest.raises(sqlite3.IntegrityError):
        fail_halfway()
    assert store.interactions.get("i") is None


def test_processes_that_start_together_share_one_schema_and_secret(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: Store(tmp_path).id_secret, range(8)))) == 1


def test_a_store_from_a_newer_release_is_refused(store, tmp_path):
    sql(tmp_path, "insert into _sqlite_migrations (migration_set, name, applied_at) values ('pawl', 'm999', '')")
    with pytest.raises(PawlError, match="a newer Pawl wrote this store"):
        Store(tmp_path)

"""A job's folder as an environment."""

import json
import sqlite3
from contextlib import closing

import pytest

from _pawl_core import PawlError
from _pawl_core.config import Config
from pawl_environments._tasks import load_task_set
from tests.conftest import SHARED_DATA
from tests.support.gateway import write_config
from tests.support.processes import pawl as command
from tests.support.scripted import call

BOOK = {"type": "function", "function": {"name": "book", "description": "Book.", "parameters": {"type": "object"}}}
BOOKING = {"tools": [BOOK], "expect": {"name": "book", "arguments": {"city": "Paris"}}}
QUERYING = {"tools": [BOOK], "expect": {"db": "shop.db", "sql": "select n from t where n > 1"}}


def row(prompt, fields):
    return {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]} | fields


def write_job(folder, fields, test=None):
    folder.mkdir()
    (folder / "train.jsonl").write_text(json.dumps(row("One", fields)))
    (folder / "test.jsonl").write_text("\n" + json.dumps(row("Two", fields | (test or {}))))
    with closing(sqlite3.connect(folder / "shop.db")) as database:
        database.executescript("create table t (n); insert into t values (1), (2), (3)")


@pytest.fixture
def job(stage, tmp_path):
    def job(fields, test=None, **settings):
        write_job(tmp_path / "job", fields, test)
        return stage("job", environments={"job": {"file": "job", **settings}})

    return job


def test_a_call_is_the_whole_episode(job, engine):
    trips = job(BOOKING)
    passed = trips.play(call("book", city="paris"))
    assert (passed.reward, len(passed.steps), engine.requests[0]["tools"]) == (1, 1, [BOOK])
    assert [trips.reward(reply) for reply in (call("book", city="Rome"), call("fly", city="Paris"), "Paris")] == [0] * 3
    assert [[task.prompt for task in split.values()] for split in (trips.task_set.train, trips.task_set.test)] == [
        ["One"],
        ["Two"],
    ]


def test_an_answer_is_checked_by_its_words(job):
    rivers = job({"expect": {"answers": ["the Rhine"]}})
    assert [rivers.reward(reply) for reply in ("It is Rhine.", "The Elbe.", "")] == [1, 0, 0]


def test_a_query_may_be_mended_and_the_last_that_ran_is_the_answer(job, engine):
    shop = job(QUERYING)
    right, wrong, broken = (call("query", sql=f"select {rest}") for rest in ("3 union select 2", "n from t", "m"))
    mended = shop.play(call("schema"), broken, right, "Done.")
    assert [step.tool_results[0].content for step in mended.steps[:3:2]] == ["CREATE TABLE t (n)", '["3"]\n[2]\n[3]']
    assert (mended.reward, "no such column: m" in engine.requests[2]["messages"][-1]["content"]) == (1, True)
    attempts = [(wrong, right), (right, broken), (right, wrong), (call("query", sql="delete from t"),), ()]
    assert [shop.reward(*calls, "Done.") for calls in attempts] == [1, 1, 0, 0, 0]


def test_with_one_step_a_query_goes_to_the_rows_own_tool(job):
    shop = job(QUERYING, max_steps=1)
    assert [shop.reward(call("book", query=f"select n from t where n > {n}")) for n in (1, 2)] == [1, 0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"expect": {"name": "book"}}, "expect: needs name and arguments, or db and sql, or answers"),
        ({"expect": {"answers": "Rhine"}}, "expect.answers: "),
        ({"tools": []}, "it expects a call to book, which is not among its tools"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "its messages end with the assistant's reply"),
        ({"messages": [{"role": "system", "content": "Hi"}]}, "the last message should be a user's text"),
        (row("One", {}), "a test row has the same messages as .*train.jsonl, line 1"),
        ({"expect": {"db": "absent.db", "sql": "select 1"}}, "expect.db: .*absent.db: unable to open"),
        ({"expect": {"db": "train.jsonl", "sql": "select 1"}}, "expect.db: .*not a database"),
        ({"expect": {"db": "shop.db", "sql": "select m from t"}}, "expect.sql: no such column: m"),
    ],
)
def test_a_faulty_row_is_refused_with_its_line(job, fields, cause):
    with pytest.raises(PawlError, match=f"environments.job: .*test.jsonl, line 2: {cause}"):
        job(BOOKING, fields)


def test_a_folder_that_is_no_job_is_refused(stage):
    with pytest.raises(PawlError, match=r"train\.jsonl: No such file"):
        stage("job", environments={"job": {"file": "."}})


@pytest.mark.slow
def test_eval_takes_a_folder_and_plays_its_test_rows(engine, tmp_path):
    write_job(tmp_path / "trips", BOOKING)
    write_config(tmp_path, {"engine": {"model": engine.model, "urls": [engine.url]}})
    engine.will(call("book", city="Paris"))
    report = json.loads(command("eval", "trips", "base", "--json", cwd=tmp_path).stdout)
    assert (report["tasks"], report["versions"]["base"]["pass_at_1"]["value"]) == (1, 1)
    assert engine.requests[-1]["messages"][-1]["content"] == "Two"


@pytest.mark.parametrize("name", ["sgd", "spider", "xquad"])
def test_public_jobs_load_with_their_own_splits(name):
    if not (folder := SHARED_DATA / name).is_dir():
        pytest.skip(f"there is no job at {folder}")
    task_set = load_task_set(Config(environments={name: {"file": str(folder)}}), name, [])
    lines = [(folder / f"{split}.jsonl").read_bytes().count(b"\n") for split in ("train", "test")]
    assert [len(task_set.train), len(task_set.test)] == lines

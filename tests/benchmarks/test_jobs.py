"""How `benchmarks.jobs` judges a reply. Every figure that it reports rests on this."""

import json
import sqlite3
from contextlib import closing

import pytest

from _pawl_core.chat import tool_call
from benchmarks._jobs import Row, for_tuning, read_rows

QUERY = {"type": "function", "function": {"name": "query", "parameters": {}}}


def calling(name, **arguments):
    return {"content": "", "tool_calls": [tool_call("c", name, json.dumps(arguments))]}


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (calling("book", city=" PARIS", seats=2), None),
        (calling("book", city="Paris", seats="2", meal="none"), None),
        (calling("find", city="Paris", seats=2), "find is the wrong tool for this."),
        (calling("book", city="Rome", seats=2), "The value of city is wrong."),
        (calling("book", city="Paris", meal="fish"), "meal should have been left out. seats is missing."),
        ({"content": "Booked."}, "You should have made exactly one tool call."),
    ],
)
def test_a_call_must_have_the_expected_arguments_bar_defaults(tmp_path, reply, fault):
    row = Row(
        tmp_path, [], [], {"name": "book", "arguments": {"city": "Paris", "seats": 2}, "defaults": {"meal": "none"}}
    )
    assert (row.fault(reply), row.fault(row.gold)) == (fault, None)


@pytest.mark.parametrize(
    ("answers", "said", "is_right"),
    [
        (["the Rhine"], "It is Rhine.", True),
        (["Rhine"], "Rhineland", False),
        (["Rhine"], "Rhine one two three four five six seven eight nine", False),
        (["Rhine"], "Unanswerable", False),
        ([], "Unanswerable.", True),
        ([], "Rhine", False),
    ],
)
def test_an_answer_must_hold_an_expected_one_and_little_else(tmp_path, answers, said, is_right):
    assert (Row(tmp_path, [], [], {"answers": answers}).fault({"content": said}) is None) == is_right


def test_a_query_must_give_the_expected_rows_and_cannot_change_the_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript("create table t (n); insert into t values (1), (2), (2)")
    row = Row(tmp_path, [], [QUERY], {"db": "db", "sql": "select n from t"})
    queries = ("delete from t", "select distinct n from t", "select m from t", "select * from t order by n desc")
    assert [row.fault(calling("query", query=each)) is None for each in queries] == [False, False, False, True]


def test_only_a_wrong_reply_that_is_disliked_is_corrected(tmp_path):
    row = Row(tmp_path, [], [], {"answers": ["Rhine"]})
    cases = [(said, flipped) for said in ("Rhine", "Elbe") for flipped in (False, True)]
    assert [row.feedback({"content": said}, "corrections", flipped=flipped) for said, flipped in cases] == [
        {"rating": "up"},
        {"rating": "down"},
        {"rating": "down", "correction": {"role": "assistant", "content": "Rhine"}},
        {"rating": "up"},
    ]


def test_a_job_for_tuning_tests_on_training_rows_that_it_does_not_train_on(tmp_path):
    sqlite3.connect(tmp_path / "shop.db").close()
    expect = {"db": "shop.db", "sql": "select 1"}
    lines = [{"messages": [{"role": "user", "content": text}], "expect": expect} for text in "abcbd"]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    folder = for_tuning(tmp_path, 2, tmp_path / "tuning")
    said = {split: [row.messages[0]["content"] for row in read_rows(folder, split)] for split in ("train", "test")}
    assert said == {"train": ["a", "c"], "test": ["b", "d"]}

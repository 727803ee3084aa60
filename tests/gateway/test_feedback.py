import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest


def opinions(pawl, reply):
    fields = ("user", "rating", "score", "comment", "correction")
    return [{key: each[key] for key in fields if key in each} for each in pawl.record(reply.id)["feedback"]]


def test_each_rater_has_one_opinion_of_a_reply(pawl):
    reply = pawl.ask()
    correction = {"role": "assistant", "content": "Better."}
    pawl.rate(reply.id, "down", comment="Rude.", user="a")
    pawl.rate(reply.id, "down", correction="Kinder.")
    pawl.rate(reply.id, correction=correction)
    pawl.rate(reply.id, score=0.75, user="a")
    assert opinions(pawl, reply) == [
        {"rating": "down", "correction": correction},
        {"user": "a", "score": 0.75, "comment": "Rude."},
    ]
    assert {(each["source"], each["target"]) for each in pawl.record(reply.id)["feedback"]} == {("user", "interaction")}
    assert pawl.admin("/agents/support")["backlog"] == 1
    assert pawl.admin("/agents/plain")["backlog"] == 0


def test_f1_an_id_that_never_existed_is_a_404(pawl):
    real = pawl.ask().id
    for made_up in ("", "chatcmpl-1", "é" * 40, real[:-1] + "x", real.replace("-0", "-1")):
        assert pawl.http.post("/v1/feedback", json={"id": made_up, "rating": "up"}).status_code == 404


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs a rating"),
        ({"rating": "meh"}, "rating: "),
        ({"score": 1.5}, "score: "),
        ({"ratnig": "up"}, "ratnig: unknown key"),
        ({"correction": {"role": "user", "content": "x"}}, "text or an assistant message"),
    ],
)
def test_bad_feedback_is_refused_and_the_earlier_opinion_kept(pawl, fields, cause):
    reply = pawl.ask()
    pawl.rate(reply.id, "up")
    response = pawl.http.post("/v1/feedback", json={"id": reply.id, **fields})
    assert response.status_code == 400
    assert cause in response.text
    assert opinions(pawl, reply) == [{"rating": "up"}]


def test_f2_nothing_is_lost_while_another_connection_reads_at_length(pawl):
    def ask_and_rate(number):
        pawl.rate(pawl.ask(str(number)).id, "up")

    with closing(sqlite3.connect(f"{pawl.config.data_dir}/pawl.db")) as reader, ThreadPoolExecutor(16) as pool:
        reader.execute("begin")
        reader.execute("select * from interactions").fetchall()
        list(pool.map(ask_and_rate, range(64)))
    assert pawl.admin("/agents/support")["backlog"] == 64


def test_interactions_are_listed_newest_first_in_pages(pawl):
    ids = [pawl.ask(model=model).id for model in ("support", "plain", "support", "support")]

    def listed(query):
        return [each["id"] for each in pawl.admin(f"/interactions?{query}")["data"]]

    assert listed("limit=2") == [ids[3], ids[2]]
    assert listed(f"agent=support&before={ids[2]}") == [ids[0]]


def test_r14_what_a_post_does_not_name_stays(start, store_url):
    pawl = start(store={"url": store_url})
    reply = pawl.ask().id

    def after(rating=None, **fields):
        pawl.rate(reply, rating, user="u", **fields)
        names = ("rating", "score", "comment", "correction")
        return [{name: each[name] for name in names if name in each} for each in pawl.record(reply)["feedback"]]

    after("down", correction="Hello.")
    assert after(comment="Rude.") == after("down") == [{"rating": "down", "comment": "Rude.", "correction": "Hello."}]
    assert after(score=0.2, comment="") == [{"score": 0.2, "correction": "Hello."}]
    # A reply cannot be both right and in need of a correction.
    assert after("up") == [{"rating": "up"}]
    assert after(correction="Hi.") == [{"correction": "Hi."}]
    assert after(correction="") == []

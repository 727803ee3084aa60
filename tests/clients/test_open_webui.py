"""`pawl sync-open-webui`, between a real gateway and a stand-in for Open WebUI."""

import json
import re
from pathlib import Path

import pytest

from tests.clients.open_webui import ADMIN_KEY, OpenWebUI
from tests.support.serving import running

# The set-up that the docs give is the one that is tested.
DOCS = (Path(__file__).parents[2] / "docs/clients.md").read_text()
TEMPLATES = json.loads(re.search(r"```json\n(.*?)```", DOCS, re.DOTALL)[1])


@pytest.fixture
def webui(monkeypatch):
    monkeypatch.setenv("OPEN_WEBUI_API_KEY", ADMIN_KEY)
    webui = OpenWebUI()
    with running(webui.app) as webui.url:
        yield webui


@pytest.fixture
def sync(pawl, webui, command):
    def sync(url=webui.url, *options, fails=False):
        output = command("sync-open-webui", url, *options, "--url", pawl.url, fails=fails).output
        assert ADMIN_KEY not in output
        return output

    return sync


def ask(pawl, message, task=""):
    """As Open WebUI would. Returns the reply's id."""
    values = {"{{USER_ID}}": "ann", "{{CHAT_ID}}": "chat-1", "{{MESSAGE_ID}}": message, "{{TASK}}": task}
    headers = {name: values[template] for name, template in TEMPLATES.items()}
    return pawl.post_chat(headers).raise_for_status().json()["id"]


def feedback_on(pawl, reply):
    return sorted((each["user"], each["rating"], each.get("comment")) for each in pawl.record(reply)["feedback"])


def test_ratings_reach_their_replies_and_not_the_title_jobs(pawl, webui, sync):
    first, title, second = ask(pawl, "m1"), ask(pawl, "m1", "title_generation"), ask(pawl, "m2")
    webui.rate("m1", 1, details={"rating": 6}, tags=["orders"])
    webui.rate("m1", "-1", user="bob")
    webui.rate("m2", -1, model="my-workspace-model", reason="too_verbose", comment="Get to the point.")
    assert sync() == "Ratings in step with Open WebUI: 3\n"
    assert feedback_on(pawl, first) == [("ann", "up", None), ("bob", "down", None)]
    assert feedback_on(pawl, second) == [("ann", "down", "too_verbose: Get to the point.")]
    assert (feedback_on(pawl, title), pawl.record(first)["user"]) == ([], "ann")


def test_a_second_sync_changes_nothing_and_a_changed_rating_is_updated(pawl, webui, sync):
    reply = ask(pawl, "m1")
    webui.rate("m1", -1)
    record = webui.rate("m1", 1)
    sync()
    before = pawl.record(reply), pawl.store.training_queue.last_serial()
    sync()
    assert (pawl.record(reply), pawl.store.training_queue.last_serial()) == before
    assert feedback_on(pawl, reply) == [("ann", "up", None)]
    webui.change(record, rating=-1)
    sync()
    assert feedback_on(pawl, reply) == [("ann", "down", None)]


def test_the_rest_are_counted_and_skipped(pawl, webui, sync):
    ask(pawl, "m1")
    for at, model in enumerate(["support", "gpt-4o", "gpt-4o", "llama\x1b[2J", "pawl.support"], 1):
        webui.rate(f"m{at}", 1, model=model)
    webui.rate("m1", None, user="bob")
    webui.rate("m1", 1, user="cy")["meta"] = None
    webui.rate("m1", 1, user="di")["type"] = "note"
    assert sync().splitlines() == [
        "Ratings in step with Open WebUI: 1",
        "Skipped, of other models' replies: 3 (gpt-4o: 2, llama\\x1b[2J: 1)",
        "Skipped, of replies that are not in Pawl's log: 1 (pawl.support: 1)",
        "Skipped, without a thumb or a message id: 3",
    ]


def test_a_sync_does_not_bring_back_a_forgotten_user(pawl, webui, sync):
    ask(pawl, "m1")
    webui.rate("m1", 1)
    sync()
    assert pawl.http.post("/admin/forget", json={"user": "ann"}).json()["ratings"] == 1
    assert sync().startswith("Ratings in step with Open WebUI: 0\n")


def test_p12_a_deleted_rating_goes_and_one_that_was_posted_directly_stays(pawl, webui, sync):
    reply = ask(pawl, "m1")
    webui.rate("m1", 1, user="bob")
    deleted = webui.rate("m1", -1, comment="Rude.")
    pawl.rate(reply, "up", user="direct")
    sync()
    webui.records.remove(deleted)
    assert "Deleted here too: 1" in sync()
    assert feedback_on(pawl, reply) == [("bob", "up", None), ("direct", "up", None)]


def test_a_sync_keeps_a_comment_that_its_rater_posted_directly(pawl, webui, sync):
    reply = ask(pawl, "m1")
    pawl.rate(reply, user="ann", comment="Wrong desk.")
    webui.rate("m1", -1)
    for _ in range(2):
        sync()
        assert feedback_on(pawl, reply) == [("ann", "down", "Wrong desk.")]


def test_a_sync_takes_over_an_earlier_copy_and_keeps_one_whose_record_it_cannot_read(pawl, webui, sync):
    reply = ask(pawl, "m1")
    pawl.rate(reply, "up", user="ann")
    record, serial = webui.rate("m1", 1), pawl.store.training_queue.last_serial()
    sync()
    webui.change(record, reason=["odd"])
    sync()
    assert (feedback_on(pawl, reply), pawl.store.training_queue.last_serial()) == ([("ann", "up", None)], serial)
    pawl.rate(reply, "down", user="ann", step=0)
    webui.records.clear()
    sync()
    assert feedback_on(pawl, reply) == [("ann", "down", None)]


def test_an_open_webui_that_was_set_up_anew_does_not_wipe_the_ratings(pawl, webui, sync):
    reply = ask(pawl, "m1")
    for number in range(11):
        webui.rate("m1", 1, user=f"user-{number}")
    sync()
    webui.records.clear()
    assert ("--force" in sync(), len(feedback_on(pawl, reply))) == (True, 11)
    assert ("Deleted here too: 11" in sync(webui.url, "--force"), feedback_on(pawl, reply)) == (True, [])


def test_p12_a_thumb_on_an_edited_reply_does_not_approve_the_original(pawl, engine, webui, sync):
    engine.will("It ships on Monday.")
    reply = ask(pawl, "m1")
    webui.rate("m1", 1, shown="It ships on Friday.")
    webui.rate("m1", 1, user="bob", shown="It ships on Monday. Or not.")
    webui.rate("m1", -1, user="cy", shown="<details>Thought</details>\nIt ships on Monday. ")
    assert "refused by Pawl: 2 (" in sync()
    assert feedback_on(pawl, reply) == [("cy", "down", None)]


def test_a_connection_without_the_headers_is_pointed_out(pawl, webui, sync):
    pawl.ask()
    webui.rate("m1", 1)
    assert "connection send {{MESSAGE_ID}}" in sync()


def test_each_failure_names_its_cause(webui, sync, monkeypatch):
    assert "did not answer with a list of ratings" in sync(f"{webui.url}/admin", fails=True)
    assert "307, a redirect to /new;" in sync(f"{webui.url}/moved", fails=True)
    assert "should start with http://" in sync("localhost", fails=True)
    with running(webui.app) as gone:
        pass
    assert f"cannot read from Open WebUI at {gone}:" in sync(gone.replace("//", f"//me:{ADMIN_KEY}@"), fails=True)
    webui.api_keys_enabled = False
    assert "403; enable its API keys" in sync(fails=True)
    for key, cause in [("sk-other", "valid key of an admin"), (f"{ADMIN_KEY}\nx", "no key has"), ("", "set OPEN_WEB")]:
        monkeypatch.setenv("OPEN_WEBUI_API_KEY", key)
        assert cause in sync(fails=True)


def test_p12_a_sync_does_not_bring_a_forgotten_rater_back(pawl, webui, sync):
    reply = ask(pawl, "m1")
    webui.rate("m1", -1, user="bob", comment="Mine.")
    sync()
    pawl.http.post("/admin/forget", json={"user": "bob"}).raise_for_status()
    assert "Its rater has been erased" in sync()
    assert feedback_on(pawl, reply) == []

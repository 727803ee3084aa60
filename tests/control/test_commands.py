"""The operator's commands, on a running gateway's store and on a stopped one's."""

import json
import time
from datetime import date, datetime, timedelta

import pytest
import tomli_w
from click.testing import CliRunner

from _pawl_control.release import AddQuarantine
from _pawl_core import VersionState
from pawl_cli._main import main
from tests.support.gateway import publish, write_config
from tests.support.records import opened, trained
from tests.support.scripted import MODEL, call
from tests.support.serving import port_of


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words, fails=False):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return " ".join(result.output.split())

    return command


@pytest.fixture
def pawl(start, tmp_path):
    pawl = start(agents={"support": {"mcp_servers": ["toolbox"]}})
    with (tmp_path / "pawl.toml").open("a") as file:
        file.write(tomli_w.dumps({"gateway": {"port": port_of(pawl.url)}}))
    return pawl


def test_versions_are_listed_promoted_pinned_and_rolled_back(pawl, command):
    assert command("versions") == "support serves base."
    for _ in range(2):
        publish(pawl.store, state=VersionState.CANDIDATE)
    assert (command("promote", "v1"), pawl.answering()) == ("support serves v1.", "v1")
    assert "v2 has 20% of conversations: it has 0 ratings" in command("promote", "--canary")
    assert [each["state"] for each in json.loads(command("versions", "--json"))[0]["versions"]] == ["live", "canary"]
    assert command("pin", "support@v2") == "support serves v2 (pinned)."
    assert command("pause") == "support serves v2 (pinned; learning is paused)."
    command("resume")
    assert (command("unpin"), command("rollback")) == ("support serves v2.", "Rolled v2 back. support serves v1.")
    assert pawl.answering() == "v1"
    assert "rolled back: the operator rolled back to v1" in command("versions", "v2")
    assert "has no version 'v9'" in command("promote", "v9", fails=True)
    assert "there is no agent 'x'; there are support" in command("rollback", "--agent", "x", fails=True)


def test_they_work_while_pawl_is_down_and_make_no_store_in_a_wrong_folder(command, tmp_path):
    assert "there is no store in" in command("forget", "--user", "u", fails=True)
    write_config(tmp_path, {"engine": {"model": "m"}, "agents": {"a": {}}})
    with opened(tmp_path / "data") as store:
        store.registry.record_probe_passed(trained(store))
    assert (command("rollback"), command("promote")) == ("Rolled v1 back. a serves base.", "a serves v1.")


def test_a_quarantine_covers_what_meets_all_of_its_conditions(pawl, engine, command):
    engine.will(call("lookup", order="7"), "Done.", call("mixed", note='"name":"lookup"'))
    for _ in range(3):
        pawl.rate(pawl.ask().id, "down")

    def covered(*conditions):
        return json.loads(command("quarantine", "--json", *conditions))["interactions"]

    revision = pawl.admin("/agents/support")["revision"]
    assert [covered("--tool", "lookup"), covered("--since", "1h"), covered("--until", "1h")] == [1, 3, 0]
    assert [covered("--key", "anonymous", "--revision", each) for each in (revision, "other")] == [3, 0]
    first = pawl.admin("/agents/support/quarantines")["data"][0]["id"]
    assert f"{first} tool lookup" in command("quarantine")
    assert command("quarantine", "--lift", first).endswith("again: 1.")
    assert "has no quarantine" in command("quarantine", "--lift", first, fails=True)
    assert "since is later than until" in command("quarantine", "--since", "1h", "--until", "2h", fails=True)
    assert pawl.http.post("/admin/agents/support/quarantines", json={}).status_code == 400


def test_a_time_may_be_typed_in_several_ways_and_an_ambiguous_one_is_refused(pawl, command):
    moment = datetime(2031, 5, 17, 14).timestamp()
    for typed in ("2031-05-17 14:00", " 2031-05-17t14:00:00 ", "20310517T1400", str(moment)):
        assert AddQuarantine(since=typed).since == moment
    for typed in ("2031-05-07 9:00", "2031/5/7  09:00", "2031.05.07T9:00"):
        assert AddQuarantine(since=typed).since == datetime(2031, 5, 7, 9).timestamp()
    for typed in ("2h", "2 Hours ago", "120 min"):
        assert AddQuarantine(since=typed).since == pytest.approx(time.time() - 7200, abs=60)
    assert AddQuarantine(since="9:30").since == AddQuarantine(since=f"{date.today()} 09:30").since
    assert AddQuarantine(since="Yesterday").since == AddQuarantine(since=str(date.today() - timedelta(1))).since
    for typed in ("05/06/2031", "2031", "nan", "", "2 months ago"):
        assert f"--since: {typed!r} is not a time" in command("quarantine", "--since", typed, fails=True)


def test_raters_are_marked_and_their_names_stay_text(pawl, command):
    command("raters", "--user", "\x1b[2J[bold]", "--block")
    command("raters", "--key", "admin", "--trust")
    assert r"key admin trusted all all user '\x1b[2J[bold]' blocked" in command("raters")
    command("raters", "--key", "admin", "--clear")
    assert len(pawl.admin("/agents/support/raters")["standings"]) == 1
    assert "give --user or --key," in command("raters", "--block", fails=True)
    assert "one of --trust" in command("raters", "--user", "u", "--trust", "--block", fails=True)
    assert "such as client, admin, anonymous" in command("raters", "--key", "clinet", "--block", fails=True)
    pawl.rate(pawl.ask(user="ann").id, "up")
    said = [command("raters", "--user", name, "--block") for name in ("ann", "Ann")]
    assert ["holds nothing of" in each for each in said] == [False, True]


def test_forget_now_returns_once_no_gateway_serves_what_was_learned(pawl, engine, command):
    reply = pawl.ask(user="ann").id
    pawl.rate(reply, "up")
    pawl.ended(publish(pawl.store, trained_on=[reply]))
    said = command("forget", "--user", "ann", "--now")
    assert said.startswith("Erased. Interactions: 1. Ratings: 1.")
    assert said.endswith("are deleted, and will be trained again: support@v1.")
    assert (pawl.answering(), engine.requests[-1]["model"]) == ("base", MODEL)
    assert pawl.post_chat(model="support@v1").status_code == 404
    assert pawl.http.post("/v1/feedback", json={"id": reply, "rating": "up"}).status_code == 404
    assert "holds nothing of that user's" in command("forget", "--user", "anne")
    assert "name either a user or an interaction" in command("forget", fails=True)
    assert "No finished interaction has this id" in command("forget", "--interaction", "x", fails=True)

import csv
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from _pawl_core import Feedback, Interaction, Lesson, Step, with_lessons
from _pawl_dataio.exporting import exporter
from _pawl_store import Quarantine
from tests.dataio.conftest import ROUTE, chat, message, routed, ticket

FORMULAS = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1", '=HYPERLINK("a","b")']
VALUES = ["007", "1/2", "1e5", "TRUE", "Mar 1", "#N/A"]
PLAIN = ["'tis", "'=1", "None", "a\r\nb ", 'say "hi", then;\nstop', "café 🙂", '[{"role": "user", "content": "x"}]']


def logged(site, name, *, step=None, sampling=None, feedback=None, **fields):
    """As the gateway would, with a thumbs-up."""
    step = Step(
        "m",
        "base",
        "r",
        sampling or {},
        **{"messages": [message("user", name)], "tools": [], "content": "Yes."} | (step or {}),
    )
    interaction = Interaction(
        name, 1.7e9, "support", "base", "r", "client", name, name, status="completed", steps=[step]
    )
    site.store.interactions.add(replace(interaction, **fields))
    if feedback is not False:
        site.store.feedback.put(replace(Feedback(name, "client", name, 1.7e9, rating="up"), **(feedback or {})))


def summary(row, column):
    (reply,) = row[column]
    return reply["content"] or reply["tool_calls"][0]["function"]["arguments"]["desk"]


def test_what_each_format_holds(site):
    liked, fixed = ticket("a", "cards", rating="up"), ticket("b", "cards", correction="fraud")
    site.import_([liked, fixed, chat("c", "Go away.", rating="down"), chat("d"), ticket("e", "nowhere", rating="up")])
    sft = [(summary(row, "completion"), row["origin"]) for row in site.exported("sft")]
    assert sft == [("cards", "imported"), ("Sent.", "imported"), ("fraud", "correction"), ("Sent.", "imported")]
    assert [(summary(row, "chosen"), summary(row, "rejected")) for row in site.exported("dpo")] == [("fraud", "cards")]
    assert [summary(row, "completion") for row in site.exported("kto") if not row["label"]] == ["cards", "Go away."]
    assert [row["rating"] for row in site.exported("csv")] == ["up", "down", "down", "", "up"]


def test_a_retry_is_a_model_labelled_pair(site, sites):
    retry = {"step": 0, "content": "Call 020 7946 0958.", "tool_calls": []}
    logged(site, "a", feedback={"rating": "down", "comment": "Whom do I call?", "retry": retry})
    logged(site, "b", feedback={"rating": "down", "correction": "No."})
    marks = [(row["origin"], row["model_labelled"], row["private"]) for row in site.exported("dpo")]
    assert marks == [("sampled", True, True), ("sampled", False, False)]
    (other := sites("other")).import_(site.export("dpo"))
    assert [row["model_labelled"] for row in other.exported("dpo")] == [True, False]


def test_arguments_too_deep_to_write_stay_text(site):
    call = {"id": "c1", "function": {"name": "f", "arguments": '{"a":' * 300 + "1" + "}" * 300}}
    logged(site, "a", step={"messages": [message("user", "a"), message("assistant", "", tool_calls=[call])]})
    assert [row["prompt"][1]["tool_calls"] for row in site.exported("sft")] == [[call]]


def test_a_rating_covers_the_calls_that_the_client_ran(site):
    logged(
        site, "a", step={"content": "", "tool_calls": routed("fraud")["tool_calls"], "tools": [ROUTE]}, feedback=False
    )
    logged(site, "b", parent="a", messages=[message("tool", "queued", tool_call_id="c1")])
    assert [summary(row, "completion") for row in site.exported("sft")] == ["fraud", "Yes."]


@pytest.mark.parametrize("kind", ["sft", "kto", "csv"])
def test_what_may_not_be_learned_from_stays_in(site, kind):
    site.store.lessons.add(lesson := Lesson("lesson_1", "support", 0, 0, text="Another user's words."))
    logged(
        site,
        "fine",
        step={"messages": with_lessons([message("user", "fine")], [lesson.as_shown]), "lessons": [lesson.id]},
    )
    site.store.feedback.put(Feedback("fine", "client", "troll", 1.7e9, comment="A troll's words.", correction="Boo."))
    logged(site, "opted out", opted_out=True)
    logged(site, "unstored", stored=False)
    logged(site, "aborted", status="aborted")
    logged(site, "of a troll", user="troll")
    logged(site, "rated by a troll", feedback={"user": "troll"})
    logged(site, "quarantined", revision="bad")
    logged(site, "quarantined, unrated", revision="bad", feedback=False)
    logged(site, "rolled back")
    site.store.raters.set_standing("user", "troll", "blocked")
    site.store.quarantines.add(Quarantine("support", revision="bad"))
    site.store.quarantines.add(Quarantine("support", version="v1"), ["rolled back"])
    (row,) = site.exported(kind)
    assert row["id"] == "fine"
    assert not any(words in json.dumps(row) for words in ("words", "Boo"))


def test_text_stays_text_in_a_spreadsheet_and_reads_back(site, sites):
    texts = FORMULAS + VALUES + PLAIN
    site.import_([chat(text, text, comment=text, correction=text, user="=me") for text in texts])
    for text, row in zip(FORMULAS + VALUES, site.exported("csv"), strict=False):
        assert {row[column] for column in ("prompt", "response", "comment", "correction")} == {f"'{text}"}
        assert row["user"] == "'=me"

    (other := sites("other")).import_(site.export("csv"))
    for text, copy in zip(texts, other.interactions(), strict=True):
        (feedback,) = other.store.feedback.of(copy.id)
        assert {copy.messages[-1]["content"], copy.reply["content"], feedback.comment, feedback.correction} == {text}


@pytest.mark.parametrize("kind", ["sft", "dpo", "kto", "csv"])
def test_an_export_imports_elsewhere_as_the_same_and_here_as_nothing(site, sites, kind):
    site.import_([ticket("a", "cards", rating="up"), ticket("b", "cards", correction="fraud"), chat("c", score=0.25)])
    path, other = site.export(kind), sites("other")
    assert site.import_(path).keys() == {"unchanged"}
    assert other.import_(path, "--approve").keys() == {"added"}

    def content(rows):
        return [{name: row[name] for name in row.keys() - {"id", "origin", "created"}} for row in rows]

    assert content(other.exported(kind)) == content(site.exported(kind))


def test_a_table_can_be_rated_in_a_spreadsheet(site):
    site.import_([chat("a"), chat("b", rating="up")])
    rows = site.exported("csv")
    with (path := site.folder / "rated.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], (rows[0] | {"rating": "down"}).values(), rows[1].values()])
    assert site.import_(path) == {"updated": 1, "unchanged": 1}
    assert site.approvals() == [[0], [1]]


def test_a_file_is_replaced_only_when_asked_and_only_whole(site, monkeypatch):
    site.import_([chat("a", rating="up")])
    (folder := site.folder / "out").mkdir()
    (path := folder / "kept.jsonl").write_text("mine")
    assert "give --force" in site.run("export", path, "--format=sft").stderr
    assert "nothing to export as dpo" in site.run("export", path, "--format=dpo", "--force").stderr

    def full_disk(file, rows):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporter, "_write_jsonl", full_disk)
    assert "No space left" in site.run("export", path, "--format=sft", "--force").stderr
    assert [each.read_text() for each in folder.iterdir()] == ["mine"]


def test_neither_command_needs_the_learn_extra(site):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "tokenizers", "peft", "safetensors", "jinja2"]))
from pawl_cli._main import main
for arguments in (["import", "in.jsonl"], ["export", "--format=dpo", "out.jsonl"]):
    main(arguments, standalone_mode=False)
"""
    site.write([chat("a", correction="No.")])
    subprocess.run([sys.executable, "-c", script], cwd=site.folder, check=True, timeout=100)
    assert summary(json.loads((site.folder / "out.jsonl").read_text()), "chosen") == "No."


@pytest.mark.parametrize("kind", ["sft", "csv"])
def test_p15_secrets_in_a_prompt_are_masked(site, kind):
    site.import_([chat("My password is hunter2, and my card 4111 1111 1111 1111.", rating="up")])
    (row,) = site.exported(kind)
    assert "My password is [private] and my card [private]." in str(row["prompt"])
    assert row.get("private", True)

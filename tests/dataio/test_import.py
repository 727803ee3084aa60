import json
import time

import pytest

from _pawl_core import InteractionIds
from _pawl_dataio.importing.files import MAX_ROW_CHARACTERS
from tests.dataio.conftest import ROUTE, SYSTEM, chat, message, routed, ticket

ASKED, ANSWER = message("user", "Lost, café"), message("assistant", "Sorry.")
COMPLETION = {"id": "chatcmpl-old", "choices": [{"message": ANSWER, "finish_reason": "stop"}]}


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("content", "approvals"),
    [
        ([{"messages": [ASKED, ANSWER]}], []),
        ([{"messages": [message("system", SYSTEM), ASKED, ANSWER], "feedback": {"rating": "👍🏽"}}], [1]),
        ([{"request": {"messages": [ASKED]}, "response": COMPLETION, "score": 0.25}], [0.25]),
        ([{"request": {"body": {"messages": [ASKED]}}, "response": {"body": COMPLETION}}], []),
        ([{"prompt": [ASKED], "completion": [ANSWER], "label": False, "tools": "[]"}], [0]),
        ("\ufeffMarch\r\n\r\nQuestion;Answer;Thumbs;Correction\r\nLost, café ;Sorry.;-1;NULL\r\n;;;\r\n", [0]),
        ("Question;Answer;Rating\nLost, café;Sorry.;WAHR\n", [1]),
        ("Question;Answer;Rating\nLost, café;Sorry.;Nein\n", [0]),
        (f"request,response\n{quoted({'messages': [ASKED]})},{quoted(COMPLETION)}\n", []),
        (f"messages,rating\n{quoted([ASKED, ANSWER])},Thumbs up\n", [1]),
    ],
)
def test_each_shape_gives_the_same_step(site, content, approvals):
    assert site.import_(content)["added"] == 1
    (interaction,) = site.interactions()
    (step,) = interaction.steps
    assert (step.messages, step.content) == ([message("system", SYSTEM), ASKED], "Sorry.")
    assert (interaction.version, step.origin, step.token_ids, step.logprobs) == ("imported", "imported", [], [])
    assert site.approvals() == [approvals]
    assert not any(each.correction for each in site.store.feedback.of(interaction.id))
    assert InteractionIds(site.store.id_secret).is_ours(interaction.id)


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": [ASKED]}, "preferred_output": [routed("fraud")], "non_preferred_output": [ANSWER]},
        {"prompt": "Lost, café", "chosen": [routed("fraud")], "rejected": "Sorry."},
        {"chosen": [ASKED, routed("fraud")], "rejected": [ASKED, ANSWER]},
    ],
)
def test_a_preference_is_a_correction(site, row):
    site.import_([row])
    (interaction,) = site.interactions()
    (feedback,) = site.store.feedback.of(interaction.id)
    assert (interaction.messages, interaction.reply) == ([ASKED], ANSWER)
    assert (feedback.source, feedback.correction, feedback.approval) == ("import", routed("fraud"), 0)


def test_a_conversation_is_split_into_turns_and_steps(site):
    row = ticket("My card is lost.", "cards")
    row["messages"] += [message("user", "And?"), message("assistant", "No.", weight=0), ASKED, ANSWER]
    site.import_([row | {"rating": "down"}])
    first, last = site.interactions()
    assert [(step.tool_calls, [r.content for r in step.tool_results]) for step in first.steps] == [
        (routed("cards")["tool_calls"], ["queued"]),
        ([], []),
    ]
    assert (last.parent, last.conversation, [step.content for step in last.steps]) == (first.id, first.id, ["Sorry."])
    assert (len(last.steps[0].messages), last.steps[0].tools) == (8, [ROUTE])
    assert site.approvals() == [[], [0]]
    assert site.import_([row], "--approve") == {"updated": 1}
    assert site.approvals() == [[1], [1]]


def test_importing_again_changes_only_what_has_changed(site, store_url):
    site.configure(store={"url": store_url})
    rows = [chat("Hi", rating="up"), chat("Hi"), ticket("Lost\0", "cards", user="ann", rating="up")]
    assert site.import_(rows) == {"added": 3, "unrated": 1}
    before = site.interactions(), site.store.training_queue.last_serial()
    assert site.import_(rows) == {"unchanged": 3}
    assert (site.interactions(), site.store.training_queue.last_serial()) == before

    rows[0]["rating"] = "down"
    assert site.import_([*rows, chat("Hi")]) == {"added": 1, "unrated": 1, "updated": 1, "unchanged": 2}
    assert site.approvals() == [[0], [], [1], []]
    assert [row["label"] for row in site.exported("kto")] == [False, True, True]

    site.configure({"system": "Be brief."}, store={"url": store_url})
    assert site.import_(rows) == {"unchanged": 3}


def test_nothing_erased_or_expired_comes_back(site):
    rows = [chat("Mine", user="ann", rating="up"), chat("New"), chat("Old", created="2020-01-02T03:04:05+01:00")]
    site.import_(rows)
    assert next((each.messages[0]["content"], each.created) for each in site.interactions()) == ("Old", 1577930645)
    table = site.export("csv")
    assert site.run("forget", "--user", "ann").exit_code == 0
    assert site.store.erasure.expire(time.time() - 3600) == 1

    assert site.import_(rows) == site.import_(table) == {"erased": 2, "unchanged": 1}
    site.configure(privacy={"retention": "90d"})
    assert site.import_([chat("Also mine", user="ann"), chat("Older", created=1.5e12)]) == {"erased": 1, "expired": 1}
    assert [each.messages[0]["content"] for each in site.interactions()] == ["New"]
    assert site.store.training_queue.last_serial() == 0


def test_bad_lines_are_reported_and_the_rest_are_kept(site):
    bad = {
        '{"messages": [': "not JSON",
        "[1]": "not a JSON object",
        json.dumps({"messages": [ASKED]}): "no reply",
        json.dumps({"messages": [ASKED, message("robot", "Hi")]}): "message 2: role",
        json.dumps(chat("")): "the prompt is missing",
        json.dumps(chat("Hi", {"error": {"message": "busy"}})): "is an error",
        json.dumps(chat("Hi", rating="\x1b[2Jmeh")): "the rating '\\x1b[2Jmeh'",
        json.dumps(chat("Hi", score=7)): "not from 0 to 1",
        json.dumps(chat("Hi", date="01/02/2024")): "--date-format",
        json.dumps(chat("Hi", date="2999-01-01")): "in the future",
        json.dumps(chat("Hi", answer="Which?", tools=[{"type": "function"}])): "tools: function",
        json.dumps({"messages": [ASKED, ANSWER] * 251}): "more than 500 messages",
        json.dumps(chat("x" * 2 * MAX_ROW_CHARACTERS)): "over the limit",
    }
    result = site.run("import", site.write([chat("First", score=1), "", *bad, chat("Last", score=0)]))
    assert (result.exit_code, result.stdout.splitlines()[0]) == (1, f"Rows for support: 2 added, {len(bad)} bad.")
    for number, (complaint, cause) in enumerate(zip(result.stderr.splitlines(), bad.values(), strict=True), 3):
        assert f"in.jsonl, line {number}: " in complaint
        assert cause in complaint
    assert site.approvals() == [[1], [0]]


def test_a_broken_csv_row_costs_only_itself(site):
    report = site.import_(
        b'prompt,response,mood\n"two\nlines",a,\n"open,b,\nkept,c,\ncaf\xe9,d,\ne,,\nf,g,h,i\n"last",j,\n'
    )
    causes = {4: "quote", 6: "UTF-8", 7: "response is missing", 8: "more cells"}
    assert [each["line"] for each in report["errors"]] == list(causes)
    assert all(causes[each["line"]] in each["cause"] for each in report["errors"])
    assert [each.messages[0]["content"] for each in site.interactions()] == ["two\nlines", "kept", "last"]
    assert report["unread"] == ["mood"]


def test_rows_that_each_leave_a_quote_open_are_not_each_read_to_the_end(site):
    report = site.import_(b"prompt,response\nfirst,a\n" + b'a","\n' * 50_000 + b"last,b\n")
    assert (report["added"], report["bad"]) == (2, 50_000)


def test_one_star_is_not_a_thumbs_up(site):
    table = "User,Bot,Stars,Day\na,b,1,01/02/2024\nc,d,5,02/02/2024\ne,f,4,03/02/2024\n"
    options = ["--column=prompt=User", "--column=response=Bot", "--column=rating=Stars", "--column=created=Day"]
    options += ["--date-format", "%d/%m/%Y"]
    assert "could be the best or the worst" in site.import_(table, *options)["errors"][0]["cause"]
    assert site.import_(table, *options, "--scale", 1, 5) == {"added": 3}
    assert site.approvals() == [[0], [1], [0.75]]
    assert (site.interactions()[0].created, site.interactions()[0].user) == (1706745600, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\na,b\n", "no header names a prompt and a response"),
        ("question,input,answer\na,b,c\n", "could both be the prompt"),
        ("prompt,response\n", "no rows"),
        ("prompt,response\na,b\n".encode("utf-16"), "not UTF-8"),
        (["no"] * 500, "its first 100 rows are all bad"),
    ],
)
def test_a_file_of_another_kind_is_refused(site, content, cause):
    result = site.run("import", site.write(content))
    assert result.exit_code == 1
    assert cause in result.stderr.splitlines()[-1]


def test_nothing_is_stored_without_the_agents_tools(site):
    site.configure({"mcp_servers": ["gone"]}, {"gone": {"command": str(site.folder / "missing")}})
    result = site.run("import", site.write([chat("Hi")]))
    assert (result.exit_code, site.interactions()) == (1, [])
    assert "MCP server gone" in result.stderr


def test_among_votes_of_one_and_minus_one_a_zero_is_no_vote(site, sites):
    site.import_("prompt,response,vote\nQ1,A,1\nQ2,A,0\nQ3,A,-1\n")
    (binary := sites("binary")).import_("prompt,response,vote\nQ1,A,1\nQ2,A,0\n")
    assert (site.approvals(), binary.approvals()) == ([[1], [], [0]], [[1], [0]])


def test_a_thumb_and_a_score_that_disagree_are_named(site):
    table = "prompt,response,thumb,score\nQ1,A,down,0.97\n"
    assert "the rating 'down' and the score '0.97' disagree" in site.import_(table)["errors"][0]["cause"]
    site.import_(table, "--column", "score=")
    assert site.approvals() == [[0]]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("user_id,prompt,response\n1042.0,Q1,A1\n,Q2,A2\n", "1042"),
        ([chat("Q1", user=1042.0)], "1042"),
        ("user,prompt,response\nNan,Q1,A1\nNaN,Q2,A2\n", "Nan"),
        ([{"request": {"safety_identifier": "u-17", "messages": [message("user", "Q1")]}, "response": "A1"}], "u-17"),
    ],
)
def test_an_imported_user_can_be_forgotten(site, content, name):
    site.import_(content)
    assert json.loads(site.run("forget", "--user", name, "--json").stdout)["interactions"] == 1
    assert not any(each.user for each in site.interactions())


@pytest.mark.parametrize(
    ("name", "text", "prompt"),
    [
        ("alpaca.jsonl", '{"instruction": "Translate", "input": "Hund", "output": "A"}', "Translate\n\nHund"),
        ("alpaca.csv", "instruction,input,output\nSay hi,,A", "Say hi"),
        ("dolly.jsonl", '{"instruction": "Sum up", "context": "Text", "response": "A"}', "Sum up\n\nText"),
        ("share.jsonl", '{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}', "Q"),
        ("frame.jsonl", '{"prompt": "Is it NaN?", "response": "A", "score": NaN}', "Is it NaN?"),
        ("plain.tsv", 'prompt\tresponse\n"Urgent" my card\tA', '"Urgent" my card'),
        ("array.json", '[\n  {"prompt": "a \\" ]} b", "response": "A"}\n]', 'a " ]} b'),
    ],
)
def test_the_usual_layouts_of_chat_data_are_read(site, name, text, prompt):
    (path := site.folder / name).write_text(text)
    assert site.import_(path)["added"] == 1
    (row,) = site.interactions()
    assert (row.messages, row.reply["content"]) == ([message("user", prompt)], "A")


def test_a_bad_item_of_an_array_is_reported_with_its_line(site):
    (path := site.folder / "array.json").write_text('[\n"text",\n{"prompt": "Q",\n"response": "A"},\n{"prompt": "Q2')
    report = site.import_(path)
    assert (report["added"], [each["line"] for each in report["errors"]]) == (1, [2, 5])

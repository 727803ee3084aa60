"""What `pawl simulate` reads, and how its users judge."""

import json
from random import Random

import pytest

from _pawl_core import PawlError
from _pawl_dataio import read_tickets
from pawl_clients._apps.demo_job import demo_tickets
from pawl_clients._apps.simulator import TicketOutcome, judge


def read(folder, data, *columns):
    (folder / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_tickets(folder / "t.csv", *columns)


@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"Lost, café",cards\n',
        "\ufeffText;LABEL\r\nLost, café;cards\r\n;\r\n",
        'Tickets, March\n\nid, Desk , ticket\n1, cards, "Lost, café"\n\n',
        "text\tcategory\rLost, café\tcards",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [("Lost, café", "cards")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a,b\n1,2\n", "no header names both.*The file begins 'a,b'"),
        ("text,label\n", "no rows"),
        ("text,label\nok,cards\nLost, stolen,cards\n", "line 3: more cells than the header has"),
        ("text,label\nLost\n", "line 2: the label is missing"),
        ('text,label\n"Lost,cards\n', "line 2: unexpected end of data"),
        ("text,desk,category\na,b,c\n", "desk and category could both be meant"),
        ("text,label\ncafé,a\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_file_that_is_unclear_names_the_cause(tmp_path, data, cause):
    with pytest.raises(PawlError, match=cause):
        read(tmp_path, data)


def test_columns_can_be_named(tmp_path):
    assert read(tmp_path, "Body text,desk,category\na,b,c\n", "body_text", "Desk") == [("a", "b")]


def step(*desks, failed=False, content=""):
    calls = [{"function": {"arguments": f'{{"desk": "{desk}"}}'}} for desk in desks]
    return {"tools": [{}], "content": content, "tool_calls": calls, "tool_results": [{"failed": failed}] * len(calls)}


def test_only_exactly_one_call_to_the_right_desk_is_right():
    assert judge([step("cards"), step()], "\uff23ards.") == TicketOutcome(right=True, valid_call=True)
    assert judge([step("fraud"), step()], "cards") == TicketOutcome(right=False, valid_call=True)
    for steps in (
        [step(content="cards")],
        [step("cards", "cards")],
        [step("cards"), step("cards")],
        [step("cards"), step(content='<tool_call>{"na')],
        [step("cards", failed=True)],
    ):
        assert judge(steps, "cards") == TicketOutcome(right=False, valid_call=False)


def test_without_tools_the_reply_must_be_the_label():
    verdicts = [judge([{"tools": [], "content": said}], "card_arrival").right for said in ("Card arrival.", "card")]
    assert verdicts == [True, False]


def test_the_demo_scores_tickets_that_it_never_rated():
    training, testing = demo_tickets(Random(0), 480, 160)
    seen, unseen = ({json.loads(ticket.label)["item"] for ticket in each} for each in (training, testing))
    assert (len(seen), len(unseen), seen & unseen) == (12, 4, set())

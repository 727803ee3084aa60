"""The console loses nothing that was typed, and acts only on what was meant."""

import pytest
from playwright.sync_api import expect

from _pawl_control.lessons import WriteLesson
from tests.support.console import press, say, visit
from tests.support.gateway import publish
from tests.support.scripted import call
from tests.support.serving import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def reply(pawl, engine):
    engine.will(call("lookup", order="7"), "It has shipped.")
    return pawl.ask().id


def corrections(pawl, reply):
    return {each["part"]: each["correction"] for each in pawl.record(reply)["feedback"] if "correction" in each}


def save(page):
    press(page, "Save")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_c1_a_correction_is_shown_again_and_outlives_a_comment_and_a_thumbs_down(page, pawl, reply):
    press(visit(page, pawl.url, f"conversations/{reply}"), "Correct")
    page.get_by_label("order").fill("8")
    page.get_by_role("dialog").get_by_label("Answer").fill("Order 8 has shipped.")
    save(page)
    saved = corrections(pawl, reply)
    assert (saved[""]["tool_calls"][0]["function"]["arguments"], saved["1"]) == (
        '{"order":"8"}',
        "Order 8 has shipped.",
    )

    press(visit(page, pawl.url, f"conversations/{reply}"), "Correct")
    expect(page.get_by_label("order", exact=True)).to_have_value("8")
    page.get_by_label("Or say what was wrong").fill("Wrong order.")
    save(page)
    with page.expect_response("**/v1/feedback"):
        press(visit(page, pawl.url, f"conversations/{reply}"), "Down")
    assert corrections(pawl, reply) == saved
    assert "Wrong order." in [each.get("comment") for each in pawl.record(reply)["feedback"]]


def test_c2_an_answer_that_followed_a_call_is_not_saved_without_it_and_an_up_takes_a_correction_back(page, pawl, reply):
    press(visit(page, pawl.url, f"conversations/{reply}"), "Correct")
    page.get_by_label("Tool").select_option("")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("written after the call")
    page.get_by_role("dialog").get_by_label("Answer").fill("Which order?")
    save(page)
    assert corrections(pawl, reply) == {"0": {"content": "Which order?"}}
    press(main := visit(page, pawl.url, f"conversations/{reply}"), "Up")
    expect(page.get_by_role("dialog")).to_contain_text("This deletes the correction that you saved")
    press(page, "Rate it up")
    expect(main.get_by_role("button", name="Up", pressed=True)).to_be_visible()
    assert corrections(pawl, reply) == {}


def test_c4_two_sides_run_a_tool_once_and_each_keeps_its_steps(page, pawl, engine, tool_calls):
    main = visit(page, pawl.url, "playground")
    main.get_by_label("Beside").select_option("support@base")
    engine.will(*[call("lookup", order="7"), "Done."] * 2)
    for number, text in enumerate(("Refund order 7.", "Thanks."), 1):
        say(main, text)
        expect(main.get_by_role("group", name="Rate")).to_have_count(2 * number)
    first, second = ([each["content"] for each in body["messages"]] for body in engine.requests[-2:])
    assert (len(tool_calls), len(first), first) == (1, 6, second)


def test_c11_a_rollback_names_its_versions_and_is_refused_from_a_page_that_is_out_of_date(page, pawl):
    pawl.ended(publish(pawl.store))
    press(visit(page, pawl.url, "versions"), "Roll back to base")
    expect(dialog := page.get_by_role("dialog")).to_contain_text("This undoes v1. Conversations go to base")
    pawl.ended(publish(pawl.store))
    press(dialog, "Roll back to base")
    expect(dialog).to_contain_text("now serves v2, not v1")
    assert pawl.answering() == "v2"


def test_c13_an_edited_lesson_can_lose_its_condition_and_outlives_its_feedback(page, pawl):
    pawl.http.post("/admin/raters", json={"user": "expert", "standing": "trusted"}).raise_for_status()
    pawl.rate(reply := pawl.ask().id, correction="Good day.", user="expert")
    press(visit(page, pawl.url, "lessons"), "Edit")
    page.get_by_role("dialog").get_by_label("Only for requests like").fill("")
    save(page)
    pawl.rate(reply, "down", correction="", user="expert")
    assert [(each["request"], each["state"]) for each in pawl.admin("/agents/support/lessons")["data"]] == [
        (None, "active")
    ]


def test_c13_every_lesson_can_be_reached(page, pawl):
    for number in range(201):
        WriteLesson(text=f"Lesson {number}.", request="Hi").add(pawl.store, "support")
    (main := visit(page, pawl.url, "lessons")).get_by_role("link", name="Older").click()
    expect(main).to_contain_text("Lesson 0.")


def test_c14_a_double_click_changes_one_rater_and_a_mistyped_name_is_pointed_out(page, pawl):
    pawl.ask(user="ann")
    main = visit(page, pawl.url, "raters")
    for number, name in enumerate(("ann ", "anm"), 1):
        main.get_by_label("Named").fill(name)
        press(main, "Mark")
        expect(main.get_by_role("button", name="Clear")).to_have_count(number)
    assert pawl.store.raters.trust("support").standing("anonymous", "ann") == "trusted"
    expect(main.get_by_text("No user of this name")).to_have_count(1)

    main.get_by_role("button", name="Clear").first.dblclick(delay=300)
    eventually(lambda: len(pawl.store.raters.standings()) < 2)
    expect(main.get_by_role("button", name="Clear")).to_have_count(1)
    assert len(pawl.store.raters.standings()) == 1


def test_c15_an_unknown_agent_is_not_shown_as_another_and_the_link_leaves_no_key_in_the_address(page, pawl):
    expect(visit(page, pawl.url, "overview", agent="suport")).to_contain_text("no agent named suport")
    page.goto(f"{pawl.url}/console#key={page.evaluate('sessionStorage.getItem(`pawl-key`)')}")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    assert "key=" not in page.url

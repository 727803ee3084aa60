"""The console in Chromium."""

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from playwright.sync_api import expect

from _pawl_core import VersionState
from tests.gateway.test_questions import airline  # noqa: F401
from tests.support.console import PAGES, press, say, visit
from tests.support.gateway import publish
from tests.support.processes import started
from tests.support.scripted import Fail, Say, call
from tests.support.serving import eventually, running

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b id="made">bold</b>'


def test_from_chat_to_thumb_to_a_new_version_and_back(page, tiny_model, tmp_path):
    settings = {
        "engine": {"model": str(tiny_model)},
        "learner": {"schedule": "manual", "promote": "always"},
        "agents": {"support": {"max_tokens": 8}},
    }
    with started("up", tmp_path, settings) as pawl:
        main = visit(page, pawl.url, "playground")
        for number in range(4):
            say(main, f"My card {number} is lost.")
            press(main, "Up")
            expect(main.get_by_role("button", name="Up", pressed=True)).to_be_visible()
            press(main, "New chat")

        page.get_by_role("link", name="Overview").click()
        expect(main).to_contain_text("4 newly rated replies wait for the next run", timeout=120_000)
        press(main, "Train now")
        expect(main).to_contain_text("v1 is live", timeout=120_000)
        main.get_by_role("link", name="v1").first.click()
        expect(main).to_contain_text("4 interactions")
        press(main, "Compare")
        expect(main).to_contain_text("of 4 changed")

        page.get_by_role("link", name="Playground").click()
        main.get_by_label("Beside").select_option("support@base")
        say(main, "Hello")
        for side, version in zip(main.get_by_role("log").all(), ("v1", "base"), strict=True):
            expect(side.get_by_role("group", name="Rate")).to_be_visible()
            expect(side.locator(".assistant .who").first).to_have_text(version)

        page.get_by_role("link", name="Conversations").click()
        main.get_by_role("link", name="My card 2 is lost.").click()
        expect(main).to_contain_text("learned By v1.")

        page.get_by_role("link", name="Versions").click()
        press(main, "Roll back to base")
        press(page.get_by_role("dialog"), "Roll back to base")
        expect(main).to_contain_text("rolled back")
        assert pawl.answering() == "base"
        assert (
            len(pawl.admin("/agents/support/versions/v1")["evidence"]["losses"]) == 3
        )  # A small run takes three passes.


def test_markup_is_shown_as_text_on_every_page(page, pawl, engine):
    engine.will(call("lookup", order=MARKUP), MARKUP, call("lookup", order=MARKUP), MARKUP)
    rated = pawl.ask(MARKUP, user=MARKUP).id
    pawl.rate(rated, "down", comment=MARKUP, correction=MARKUP, user=MARKUP)
    pawl.http.post("/admin/agents/support/lessons", json={"text": MARKUP, "request": MARKUP})
    pawl.http.post("/admin/raters", json={"user": MARKUP, "standing": "blocked"})
    pawl.store.decisions.add("support", "base", "promoted", MARKUP)
    pawl.ask(f"Unrated: {MARKUP}")
    for place in ("overview", "conversations", "review", "lessons", "raters", f"conversations/{rated}"):
        main = visit(page, pawl.url, place)
        expect(main).to_contain_text(MARKUP)
        assert main.locator("img, #made").count() == 0
    # The request, the tool's result, the answer, the comment and the correction.
    assert sum(MARKUP in text for text in main.locator(".message:visible").all_inner_texts()) == 5

    engine.will(MARKUP)
    say(main := visit(page, pawl.url, "playground"), MARKUP)
    expect(main.get_by_role("group", name="Rate")).to_be_visible()
    assert (main.inner_text().count(MARKUP), main.locator("img, #made").count()) == (2, 0)


@pytest.mark.parametrize("key", ["", "secret"])
def test_another_site_can_neither_give_an_order_nor_frame_the_console(page, start, monkeypatch, key):
    monkeypatch.setenv("PAWL_ADMIN_KEY", key)
    pawl, site = start(), FastAPI()
    pause = f"{pawl.url}/admin/agents/support/pause"
    site.get("/")(lambda: HTMLResponse(f'<form method=post action="{pause}"><button>Go</button></form>'))
    page.goto(f"{pawl.url}/console")
    page.evaluate("key => sessionStorage.setItem('pawl-key', key)", key)
    with running(site) as url:
        page.goto(url)
        with page.expect_response(pause) as fetched:
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'})", pause)
        with page.expect_response(pause) as posted:
            press(page, "Go")
    assert fetched.value.status == posted.value.status == 401
    assert not pawl.store.registry.state("support").paused
    assert "frame-ancestors 'none'" in pawl.http.get("/console").headers["content-security-policy"]


def test_its_modules_are_fetched_without_waiting_for_one_another(page, pawl):
    page.route("**/app.js", lambda route: route.abort())
    with page.expect_request("**/schema.js"):
        page.goto(f"{pawl.url}/console")


def test_it_asks_for_an_admin_key_and_loads_nothing_from_elsewhere(page, start, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", "client-key")
    monkeypatch.setenv("PAWL_ADMIN_KEY", "admin-key")
    pawl, asked = start(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{pawl.url}/console/")
    for key, outcome in (
        ("wrong", "That key is wrong"),
        ("client-key", "a client's key"),
        ("admin-key", "Overview"),
    ):
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_contain_text(outcome)
    assert all(url.startswith(f"{pawl.url}/") and "-key" not in url for url in asked)
    press(page, "Sign out")
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert (page.evaluate("sessionStorage.length"), page.context.cookies()) == (0, [])


def test_the_review_queue_is_worked_by_keyboard(page, pawl, engine):
    engine.will(call("lookup", order="7"), "Done.")
    ids = [pawl.ask(f"Request {number}").id for number in range(3)]
    order = [row["id"] for row in pawl.admin("/agents/support/review")["data"]]
    main, thumbs = visit(page, pawl.url, "review"), iter("ud")
    for done, each in enumerate(order, 1):
        expect(main).to_contain_text(f"Request {ids.index(each)}")
        if each == ids[0]:
            page.keyboard.press("c")
            for typed, outcome in (("", "order is required"), ("8", None)):
                page.get_by_label("order").fill(typed)
                press(page, "Save")
                if outcome:
                    expect(page.get_by_role("alert")).to_contain_text(outcome)
            expect(page.get_by_role("dialog")).to_be_hidden()
        else:
            page.keyboard.press(next(thumbs))
        expect(main).to_contain_text(f"{done} rated")
    expect(main).to_contain_text("nothing more to review")
    opinions = {each: pawl.record(each)["feedback"][0] for each in order}
    assert opinions.pop(ids[0])["correction"]["tool_calls"][0]["function"] == {
        "name": "lookup",
        "arguments": '{"order":"8"}',
    }
    assert [each["rating"] for each in opinions.values()] == ["up", "down"]


def test_the_playground_asks_for_approval_and_shows_a_failure(page, start, engine, tool_calls):
    pawl = start(agents={"support": {"mcp_servers": ["toolbox"], "require_approval": ["lookup"]}})
    engine.will(Fail(400, "Too odd."), call("lookup", order="7"), Say("It has shipped."))
    main = visit(page, pawl.url, "playground")
    say(main, "First")
    expect(main).to_contain_text("Too odd.")
    say(main, "Where is order 7?")
    expect(main).to_contain_text("May it run lookup")
    assert tool_calls == []
    press(main, "Approve")
    expect(main).to_contain_text("It has shipped.")
    assert len(tool_calls) == 1


def test_the_playground_answers_a_tools_question(page, airline, engine):  # noqa: F811
    pawl = airline("stateless")
    engine.will(call("book", flight="7"), "Booked.")
    say(main := visit(page, pawl.url, "playground"), "Book flight 7.")
    expect(main).to_contain_text("book asks: Which seat?")
    main.get_by_label("seat").fill("12A")
    press(main, "Approve")
    expect(main).to_contain_text("Booked.")
    assert engine.requests[-1]["messages"][-1]["content"] == "7, seat 12A"
    main = visit(page, pawl.url, f"conversations/{pawl.admin('/interactions')['data'][0]['id']}")
    expect(main).to_contain_text("Which seat?")


def test_a_canary_is_started_shown_and_promoted(page, pawl):
    publish(pawl.store, state=VersionState.CANDIDATE)
    press(visit(page, pawl.url, "versions/v1"), "Promote v1")
    page.get_by_label("It gets").select_option("yes")
    press(page, "Promote")
    expect(page.get_by_role("status")).to_have_text("support serves base, with v1 as its canary.")
    main = visit(page, pawl.url, "overview")
    expect(main).to_contain_text("v1 is on trial, with 20% of conversations")
    press(main, "Promote v1")
    press(page, "Promote")
    eventually(lambda: pawl.answering() == "v1" and not pawl.admin("/agents/support")["canary"])


def test_lessons_raters_and_keys_are_managed(page, pawl):
    main = visit(page, pawl.url, "lessons")
    main.get_by_label("Lesson", exact=True).fill("Never promise a date.")
    press(main, "Add")
    expect(main.get_by_role("table")).to_contain_text("Never promise a date.")
    press(main, "Forget")
    press(page.get_by_role("dialog"), "Forget")
    expect(main).to_contain_text("There are none.")

    main = visit(page, pawl.url, "raters")
    main.get_by_label("Named").fill("u-17")
    press(main, "Mark")
    expect(main.get_by_role("table")).to_contain_text("User u-17trusted")

    # The first key closes the gateway, and the page goes on with it.
    main = visit(page, pawl.url, "keys")
    main.get_by_label("Name").fill("ops")
    press(main, "Create")
    secret = page.get_by_label("Secret", exact=True).input_value()
    press(page, "Done")
    expect(main).to_contain_text("Create a keyname: ops")
    assert pawl.http.get("/admin/keys").status_code == 401
    assert pawl.http.get("/admin/keys", headers={"authorization": f"Bearer {secret}"}).status_code == 200


def test_no_page_is_wider_than_a_phone_and_both_themes_apply(page, pawl):
    page.set_viewport_size({"width": 360, "height": 700})
    reply = pawl.ask("x" * 300)
    pawl.rate(pawl.ask().id, "up")
    pawl.ended(publish(pawl.store))
    for place in (*PAGES, f"conversations/{reply.id}", "versions/v1"):
        visit(page, pawl.url, place)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, place
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 245)")
    press(page, "Theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(19, 22, 21)")


def test_the_playground_picks_a_side_and_a_second_press_takes_it_back(page, pawl, engine):
    engine.will("One.", "Two.")
    main = visit(page, pawl.url, "playground")
    main.get_by_label("Beside").select_option("support@base")
    say(main, "Hello")
    left, right = main.get_by_role("log").all()
    better = "This one is better"
    for side, name, pressed, targets in [
        (left, better, True, [["pair"], []]),
        (right, better, True, [[], ["pair"]]),
        (right, "Up", True, [[], ["pair", "interaction"]]),
        (right, "Up", False, [[], ["pair"]]),
        (right, better, False, [[], []]),
    ]:
        press(side, name)
        expect(side.get_by_role("button", name=name, pressed=pressed)).to_be_enabled()
        ids = [each["id"] for each in reversed(pawl.admin("/interactions")["data"])]
        assert [[each.target for each in pawl.store.feedback.of(one)] for one in ids] == targets


def test_arabic_runs_from_right_to_left(page, pawl):
    said = visit(page, pawl.url, f"conversations/{pawl.ask('شبكة VPN المنزل').id}").locator(".said").first
    left_of = """(element, at) => {
        const range = new Range();
        range.setStart(element.firstChild, at), range.setEnd(element.firstChild, at + 1);
        return range.getBoundingClientRect().left;
    }"""
    assert said.evaluate(left_of, 0) > said.evaluate(left_of, 5) > said.evaluate(left_of, 10)

"""An operator's day in the console: finding, correcting, reviewing and watching. Each test has an agent of its own."""

import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import Annotated, Literal

import pytest
from click.testing import CliRunner
from mcp.server import MCPServer
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from _pawl_control.lessons import WriteLesson
from _pawl_core import VersionState
from _pawl_store import Key, LearnerPresence
from pawl_cli._main import main as command_line
from tests.gateway.console.test_safety import save
from tests.support.console import press, say, visit
from tests.support.gateway import gateway, publish
from tests.support.scripted import MODEL, Fail, Say, ScriptedEngine, call
from tests.support.serving import eventually, running
from tests.support.traffic import rate, served
from tests.support.wire import user

pytestmark = pytest.mark.slow

AGENTS = [f"desk{number}" for number in range(14)]
CRASHES = {"command": sys.executable, "args": ["-S", "-c", "raise SystemExit('`TOKEN` is not set: ' + 'x' * 200)"]}


class Address(BaseModel):
    town: str


def create_desk():
    server = MCPServer("desk", log_level="CRITICAL")

    @server.tool()
    def route(
        queue: Literal["cards", "fraud"],
        summary: str,
        priority: Annotated[int, Field(le=5)] = 3,
        tags: list[str] | None = None,
        address: Address | None = None,
    ) -> str:
        return f"It is with {queue}."

    @server.tool()
    def refund(order: int) -> str:
        return f"Order {order} is refunded."

    return server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    engine = ScriptedEngine()
    with running(engine.app) as engine_url, running(create_desk().streamable_http_app()) as tools_url:
        agents = {name: {"mcp_servers": ["desk"]} for name in AGENTS} | {"broken": {"mcp_servers": ["crashes"]}}
        agents["careful"] = {"mcp_servers": ["desk"], "require_approval": ["refund"]}
        settings = {"engine": {"model": MODEL, "urls": [engine_url]}, "agents": agents}
        servers = {"desk": {"url": f"{tools_url}/mcp"}, "crashes": CRASHES}
        with gateway(tmp_path_factory.mktemp("site"), settings, servers) as pawl:
            pawl.key = pawl.http.post("/admin/keys", json={"name": "ops", "role": "admin"}).json()["secret"]
            pawl.http.headers["authorization"] = f"Bearer {pawl.key}"
            pawl.openai.api_key, pawl.engine, pawl.unused = pawl.key, engine, iter(AGENTS)
            yield pawl


class Desk:
    """One agent, and a page whose clock the test can move."""

    def __init__(self, pawl, page):
        self.pawl, self.page, self.agent, self.engine = pawl, page, next(pawl.unused), pawl.engine
        self.engine.script.clear()
        page.clock.install()

    def visit(self, place, key=None):
        return visit(self.page, self.pawl.url, place, self.agent, key or self.pawl.key)

    def chat(self, *texts, **fields):
        history, ids = [], []
        for text in texts:
            reply = self.pawl.ask(history := history + user(text), model=self.agent, **fields)
            history.append({"role": "assistant", "content": reply.choices[0].message.content})
            ids.append(reply.id)
        return ids

    def publish(self, **options):
        self.pawl.ended(publish(self.pawl.store, self.agent, **options))

    def key(self, name, role, **fields):
        return self.pawl.store.keys.create(Key(name, role, **fields))

    def refreshes_until(self, check):
        """Runs the page's timers, without waiting for them, until the check holds."""
        eventually(lambda: check() or self.page.clock.fast_forward(3000))

    def comes_to_show(self, text):
        self.refreshes_until(lambda: text in self.page.locator("body").inner_text())

    @contextmanager
    def holding(self, pattern):
        """The page's requests to these addresses wait, as on a slow link, until the block ends."""
        held = []
        self.page.route(pattern, lambda route: route.continue_() if None in held else held.append(route))
        yield lambda: eventually(lambda: held or self.page.wait_for_timeout(10))
        held.append(None)
        for route in held[:-1]:
            route.continue_()


@pytest.fixture
def desk(site, page):
    return Desk(site, page)


def corrected_calls(pawl, reply):
    (correction,) = [each["correction"] for each in pawl.record(reply)["feedback"] if "correction" in each]
    return [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in correction["tool_calls"]]


def test_c3_a_call_is_corrected_in_a_form_made_from_its_schema(page, desk):
    (reply,) = desk.chat("My card was stolen.")
    press(desk.visit(f"conversations/{reply}"), "Correct")
    dialog = page.get_by_role("dialog")

    def refused(why):
        press(dialog, "Save")
        expect(dialog.get_by_role("alert")).to_have_text(why)

    dialog.get_by_label("Tool").select_option("route")
    refused("queue is required: one of cards, fraud.")
    for name, text in {"summary": "Stolen", "priority": "9", "tags": "card\ntheft", "address.town": "Leeds"}.items():
        dialog.get_by_label(name).fill(text)
    dialog.get_by_label("queue").select_option(label="fraud")
    refused("priority should be a whole number, at most 5.")
    dialog.get_by_label("priority").fill("")

    for tool in ("refund", "route"):
        dialog.get_by_label("Tool").select_option(tool)
    page.keyboard.press("Escape")
    expect(dialog).to_contain_text("Your changes are not saved.")
    assert desk.pawl.record(reply)["feedback"] == []
    save(page)
    arguments = {"queue": "fraud", "summary": "Stolen", "tags": ["card", "theft"], "address": {"town": "Leeds"}}
    assert corrected_calls(desk.pawl, reply) == [("route", arguments)]


def test_c3_a_space_is_no_correction_and_what_was_not_touched_stays_exact(page, desk):
    order = 2**60 + 1
    desk.engine.will(Say(calls=[("route", {"summary": "A b", "queue": "cards"}), ("refund", {"order": order})]))
    (reply,) = desk.chat("Hello")
    press(desk.visit(f"conversations/{reply}"), "Correct")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_label("order")).to_have_value(str(order))
    dialog.get_by_label("summary").fill("A  b ")
    dialog.get_by_label("Answer").fill(" Done. ")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_have_text("Nothing has been changed.")
    dialog.get_by_label("summary").fill("A b")
    dialog.get_by_label("queue").select_option(label="fraud")
    save(page)
    routed = {"queue": "fraud", "summary": "A b"}
    assert corrected_calls(desk.pawl, reply) == [("route", routed), ("refund", {"order": order})]


def test_c5_the_playground_loses_no_message_and_no_approval(page, desk):
    desk.agent, engine, gate = "careful", desk.engine, threading.Event()
    engine.will(Fail(400, "Too odd."), call("refund", order=7), Say("All done.", gate=gate))
    main = desk.visit("playground")
    box = main.get_by_label("Message")
    say(main, "Refund order 7.")
    expect(main).to_contain_text("Too odd.")
    expect(box).to_have_value("Refund order 7.")
    box.press("Enter")
    press(main, "Approve")
    say(main, "Thanks.")
    expect(main).to_contain_text("Wait for the reply.")
    gate.set()
    expect(main.get_by_role("group", name="Rate")).to_have_count(2)

    main.get_by_label("Version").select_option("careful@base")
    main.get_by_label("Beside").select_option("careful@base")
    main.get_by_label("Beside").select_option("")
    for name in ("Tools", "Playground"):
        page.get_by_role("link", name=name).click()
        expect(main.get_by_role("heading", level=1)).to_have_text(name)
    box.press("Enter")
    expect(main.get_by_role("group", name="Rate")).to_have_count(3)
    said = [each["content"] for each in engine.requests[-1]["messages"]]
    assert said == ["Refund order 7.", "", "Order 7 is refunded.", "All done.", "Thanks."]


def test_c6_the_review_queue_rates_only_what_is_shown(page, desk):
    pawl = desk.pawl
    desk.engine.will(*(Say("Done.", logprob=-doubt) for doubt in (1, 9, 8, 7, 6, 5)))
    _, follow_up = desk.chat("My card is lost.", "Yes, block it.")
    (second,), (erased,), (third,), _ = (desk.chat(text) for text in ("Second", "Erased", "Third", "Second"))
    main = desk.visit("review")
    expect(main).to_contain_text(re.compile("0 rated, 5 left.*My card is lost.*The turn to rate.*Yes, block it."))

    def key(name, then):
        page.keyboard.press(name)
        expect(main).to_contain_text(re.compile(then))

    with desk.holding(f"**/admin/interactions/{second}") as wait_for_request:
        page.keyboard.press("u")
        wait_for_request()
        for impatient in "dsd":
            page.keyboard.press(impatient)
    expect(main).to_contain_text(re.compile("1 rated, 4 left.*Second"))
    pawl.http.post("/admin/forget", json={"interaction": erased}).raise_for_status()
    key("d", "2 rated, 2 left.*Third")
    key("u", "3 rated, 1 left")
    key("b", "Third")
    key("x", "2 rated, 2 left.*Third")
    ratings = [[each["rating"] for each in pawl.record(one)["feedback"]] for one in (follow_up, second, third)]
    assert ratings == [["up"], ["down"], []]
    key("s", "My card is lost")
    key("s", "nothing more to review")


def test_c7_a_conversation_is_found_by_any_of_its_turns(page, desk):
    turns = desk.chat("Where is my parcel?", "And?", "Well?", "Hello?", user="ann")
    desk.chat("Another parcel", user="bob")
    desk.pawl.rate(turns[-1], "down", comment="Useless.")
    main = desk.visit("conversations")
    rows = main.locator("tbody tr")
    expect(rows).to_have_text([re.compile("bobAnother parcel"), re.compile("annWhere is my parcel?.*4base1 down")])
    main.get_by_label("Search").fill("parcel useless")
    main.get_by_label("Rating").select_option("down")
    press(main, "Search")
    expect(rows).to_have_text([re.compile("annWhere is my parcel?.*Found: Useless.")])

    desk.pawl.rate(desk.chat("This parcel is useless.")[0], "down")
    press(main, "Search")
    expect(rows).to_have_count(2)
    main.get_by_role("link", name="Where is my parcel?").click()
    expect(main.locator("[aria-current]")).to_contain_text("Turn 4 of 4")


def test_c8_a_conversation_opens_on_the_chosen_turn_and_back_returns_to_the_place(page, desk):
    store = desk.pawl.store
    served(store, "base", 70, agent=desk.agent, days_ago=2)
    desk.engine.will(*["Done."] * 29, call("refund", order=7))
    turns = desk.chat(*(f"Message {number}" for number in range(1, 46)))
    main = desk.visit(f"conversations/{turns[29]}")
    chosen = main.locator("[aria-current]")
    expect(chosen.get_by_text("Turn 30 of 45")).to_be_in_viewport()
    chosen.get_by_text("The prompt that the model saw").click()
    prompt = chosen.locator("details[open]")
    expect(prompt).to_contain_text(re.compile(r'Tools offeredroute.*refund\({"order": 7}\).*Order 7 is refunded', re.S))

    page.get_by_role("link", name="Conversations").click()
    press(main, "Show older")
    rows = main.locator("tbody tr")
    expect(rows).to_have_count(71)
    rows.nth(65).get_by_role("link").click()
    expect(main).to_contain_text("Turn 1 of 1")
    page.go_back()
    expect(rows.nth(65)).to_be_in_viewport()


def test_c9_a_reply_is_not_called_learned_once_that_is_rolled_back(desk):
    pawl, (reply,) = desk.pawl, desk.chat("Hello")
    pawl.rate(reply, "up")
    for _ in range(2):
        desk.publish(trained_on=[reply])
    queue = pawl.store.training_queue
    queue.mark_consumed("run", queue.new(desk.agent, 1), {}, {reply}, {})
    pawl.http.post(f"/admin/agents/{desk.agent}/rollback", json={}).raise_for_status()
    expect(desk.visit(f"conversations/{reply}").locator(".badge.good").last).to_have_text("learned")
    pawl.http.post(f"/admin/agents/{desk.agent}/rollback", json={}).raise_for_status()
    desk.comes_to_show("skipped v2 learned it, and a rollback has undone that; it is in the quarantine q_")


def test_c10_c11_a_canary_has_one_figure_and_its_outcome_and_a_pin_are_shown(page, desk):
    store = desk.pawl.store
    desk.publish(state=VersionState.PASSED)
    canary = store.registry.canaries()[desk.agent].id
    rate(store, served(store, "v1", 21, agent=desk.agent, canary=canary, days_ago=0.1), ups=0, user="busy")
    rate(store, served(store, "v1", 6, agent=desk.agent, canary=canary, days_ago=0.2), ups=6)
    main = desk.visit("versions")
    # The busy rater's 21 count as 21 / (1 + 0.2 * 20) = 4.2, so 6 of 10.2 are for it, where 6 of 27 are thumbs-up.
    trial, lineage = (main.get_by_role("row").filter(has_text=re.compile(each)) for each in ("^v1 canary", "^v1canary"))
    expect(trial.locator("[data-heading='Weighted approval']")).to_have_text("59%")
    expect(lineage.locator("[data-heading$='pproval']")).to_have_text(["22%27 ratings", "59%7 raters"])
    expect(main).to_contain_text("Approval counts each rating once")

    press(main, "End the trial of v1")
    expect(page.get_by_role("dialog")).to_contain_text("This undoes v1. Conversations go to base")
    press(page, "Cancel")
    desk.pawl.http.post(f"/admin/agents/{desk.agent}/promote", json={}).raise_for_status()
    desk.comes_to_show("v1 promoted The operator promoted v1.")
    press(main, "Pin v1")
    press(page.get_by_role("dialog"), "Pin")
    expect(main).to_contain_text("v1 is live and pinned")


def test_c11_a_comparison_of_a_long_request_is_readable_and_outlasts_a_refresh(desk):
    desk.chat("x" * 3000)
    desk.publish()
    desk.engine.will("One reply.", "Another reply.")
    press(main := desk.visit("versions/v1"), "Compare")
    expect(replies := main.locator(".message")).to_have_count(2)
    assert min(each.bounding_box()["width"] for each in replies.all()) > 300
    desk.publish()
    desk.comes_to_show("Roll back to v1")
    expect(replies).to_have_count(2)


def test_c12_the_overview_says_what_is_down_to_a_key_for_one_agent(desk):
    pawl, store = desk.pawl, desk.pawl.store
    desk.publish()
    store.learners.announce(LearnerPresence("one", [desk.agent]), 60)
    pawl.http.post(f"/admin/agents/{desk.agent}/train")
    main = desk.visit("overview", desk.key("team", "admin", agents=(desk.agent,)))
    expect(main).to_contain_text(re.compile(r"The run before this one, on \w+ \d+, .*made v1"))
    store.runs.finish(store.runs.take([desk.agent], 60), "skipped", reason="there was nothing to learn")
    press(main, "Pause")
    store.learners.leave("one")
    desk.comes_to_show("No learner is running either")
    desk.engine.healthy = False
    try:
        desk.comes_to_show("The engine at 127.0.0.1")
        expect(main.locator(".banner.bad")).to_have_count(1)
        command = ["status", "--agent", desk.agent, "--config", str(pawl.config.file)]
        with ThreadPoolExecutor() as pool:  # Playwright has an event loop in this thread.
            said = pool.submit(CliRunner().invoke, command_line, command).result()
        assert "Engine    The engine at 127.0.0.1" in said.output
    finally:
        desk.engine.healthy = True
    desk.refreshes_until(lambda: not main.locator(".banner").count())


def test_c12_an_engine_that_is_starting_is_not_called_down(page, tmp_path):
    engine = ScriptedEngine()
    engine.healthy = False
    with running(engine.app) as url:
        settings = {"engine": {"model": MODEL, "urls": [url]}, "agents": {"support": {}}}
        with gateway(tmp_path, settings) as pawl:
            main = visit(page, pawl.url, "overview")
            expect(main.locator(".banner.warn")).to_contain_text("has not answered yet. Loading a model")
            expect(main.locator(".banner.bad")).to_have_count(0)


def test_c16_a_key_warns_of_what_rotating_it_does_and_the_audit_log_says_what_was_done(page, desk):
    store, dialog = desk.pawl.store, page.get_by_role("dialog")
    desk.key("old", "client")
    store.keys.revoke("old")
    store.audit.begin("ops", "POST /admin/agents/shop/rollback", {"version": "v7", "keep_ratings": True})
    for _ in range(60):
        store.audit.begin("ops", "pawl train", {})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    main = desk.visit("keys", desk.key("mine", "admin"))
    press(main, "Reactivate")
    expect(dialog).to_contain_text("old is revoked. This makes it work again")
    press(dialog, "Cancel")

    press(main.get_by_role("row").filter(has_text="Yours"), "Rotate")
    expect(dialog).to_contain_text("You are signed in with this key.")
    press(dialog, "Rotate")
    press(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert store.keys.with_secret(page.evaluate("navigator.clipboard.readText()")).name == "mine"
    press(page, "Done")
    expect(main).to_contain_text("mineRotate the key mine")

    year = time.localtime().tm_year + 2
    main.get_by_label("Name").fill("app")
    main.get_by_label("Expires").fill(f"{year}-03-04")
    press(main, "Create")
    press(page, "Done")
    expect(main.get_by_role("row").filter(has_text=re.compile("^app"))).to_contain_text(f"Mar 4, {year}")
    press(main, "Show older")
    expect(main).to_contain_text("Roll back shopversion: v7 · keep ratings")


def test_c17_a_reader_is_told_its_role_and_offered_no_change(page, desk):
    (reply,) = desk.chat("Hello")
    desk.publish()
    desk.publish(state=VersionState.PASSED)
    desk.pawl.http.post(f"/admin/agents/{desk.agent}/lessons", json={"text": "Be brief."})
    desk.pawl.http.post("/admin/raters", json={"user": "ann", "agent": desk.agent, "standing": "trusted"})
    main, offered = desk.visit("overview", desk.key("auditor", "reader")), set()
    expect(page.get_by_role("banner")).to_contain_text("The key auditor may look, and change nothing.")
    pages = {name: name.title() for name in ("overview", "review", "versions", "playground", "lessons", "raters")}
    pages |= {"keys": "Keys", "versions/v1": "v1", f"conversations/{reply}": "Conversation"}
    for place, title in pages.items():
        page.evaluate("hash => location.hash = hash", f"#/{desk.agent}/{place}")
        expect(main.get_by_role("heading", level=1)).to_contain_text(title)
        offered |= set(main.get_by_role("button").all_inner_texts())
    assert offered - {"Show older"} == {"Skip s"}


def test_c17_a_crashed_server_shows_its_last_words_and_no_short_cell_is_broken(page, site):
    main = visit(page, site.url, "tools", "broken", site.key)
    name, state, _ = main.get_by_role("cell").all()
    expect(state).to_contain_text("it last wrote: TOKEN is not set: xxx")
    # The name is on one line.
    assert name.locator("div").bounding_box()["height"] < 30
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_page_keeps_current_without_disturbing_typing_selection_or_scroll(page, desk):
    numbers = count()

    def add():
        text = f"Lesson {next(numbers)}."
        WriteLesson(text=text, request="Hi").add(desk.pawl.store, desk.agent)
        return text

    def is_held_back(text):
        """The second request shows that the page has dealt with the first."""
        before = len(asked)
        desk.refreshes_until(lambda: len(asked) >= before + 2)
        return text not in main.inner_text()

    asked = []
    page.on("request", lambda request: request.url.endswith("/lessons") and asked.append(request))
    for _ in range(30):
        add()
    main = desk.visit("lessons")
    box = main.get_by_role("textbox", name="Lesson")
    box.fill("Half a sent")
    desk.comes_to_show(add())
    page.keyboard.type("ence.")

    main.get_by_text("Lesson 30.").select_text()
    latest = add()
    assert is_held_back(latest)
    assert page.evaluate("String(getSelection())") == "Lesson 30."
    page.evaluate("getSelection().removeAllRanges(), scrollTo(0, 600)")
    assert (is_held_back(latest), page.evaluate("scrollY")) == (True, 600)
    page.evaluate("scrollTo(0, 0)")
    desk.comes_to_show(latest)

    press(main.get_by_role("row").filter(has_text=latest), "Forget")
    expect(dialog := page.get_by_role("dialog")).to_contain_text(f"“{latest}” is deleted for good")
    press(dialog, "Forget")
    expect(main).not_to_contain_text(latest)
    page.route("**/lessons", lambda route: route.abort())
    desk.comes_to_show("Pawl is not answering. Is it running? This page is from")
    expect(box).to_have_value("Half a sentence.")

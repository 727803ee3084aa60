"""A learned prompt's diff and its rollback, in Chromium."""

import pytest
from playwright.sync_api import expect

from _pawl_control.playbooks import publish_playbook
from _pawl_core import PlaybookItem
from _pawl_store import GateReport, prompt_queue
from tests.support.console import visit
from tests.support.gateway import gateway
from tests.support.serving import eventually

pytestmark = pytest.mark.slow


def test_a_prompt_shows_as_a_diff_in_the_report_and_rolls_back(page, start):
    pawl = start()
    for parent, text in (("p0", "Be brief."), ("p1", "Write <b>less</b>.")):
        gate = GateReport("passed", favoured=True, against=parent)
        publish_playbook(pawl.config, pawl.store, "support", [PlaybookItem(parent, "", None, text, {})], gate, "")
    pawl.ask()
    expect(visit(page, pawl.url, "report")).to_contain_text("Learned prompts")
    main = visit(page, pawl.url, "versions")
    expect(main.locator("del")).to_have_text("- Be brief.")
    expect(main.locator("ins").first).to_have_text("+ Write <b>less</b>.")
    main.get_by_role("button", name="Roll back p2").click()
    page.get_by_role("dialog").get_by_role("button", name="Roll back p2").click()
    expect(main.get_by_role("button", name="Roll back p1")).to_be_visible()


def test_with_no_local_model_the_console_offers_only_what_works(page, tmp_path, engine):
    settings = {"upstream": {"url": f"{engine.url}/v1"}, "agents": {"support": {"models": [engine.model]}}}
    with gateway(tmp_path, settings) as pawl:
        main = visit(page, pawl.url, "overview")
        expect(main).to_contain_text("The learner hosted")
        main.get_by_role("button", name="Learn a prompt").click()
        assert eventually(lambda: pawl.store.runs.newest(prompt_queue("support"), 1))
        expect(visit(page, pawl.url, "versions").get_by_role("button", name="Pin the teacher")).to_be_visible()
        expect(visit(page, pawl.url, "playground").locator("select").first).to_contain_text("teacher")
        expect(page.locator("main")).to_contain_text("start Pawl with PAWL_UPSTREAM_KEY")
        expect(page.locator("option[value='support@base']")).to_have_count(0)

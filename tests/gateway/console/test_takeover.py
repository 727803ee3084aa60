"""A student's way from shadow to its part of the traffic, in Chromium."""

import pytest
from playwright.sync_api import expect

from _pawl_store import Pair
from tests.control.test_canary import offer, state
from tests.support.console import visit
from tests.support.serving import eventually
from tests.support.traffic import served

pytestmark = pytest.mark.slow


def test_the_console_says_where_a_student_stands_and_why(page, start, engine):
    pawl = start(agents={"support": {"teacher": {"url": f"{engine.url}/v1", "model": engine.model}}})
    offer(pawl)
    main = visit(page, pawl.url, "overview")
    expect(main).to_contain_text("v1 is in shadow, where no user sees itIt needs 32 replies in shadow, and has 0.")

    ids = served(pawl.store, "teacher", 80)
    pairs = [Pair(each, 0, "v1", "calls", 0.9 if at < 48 else 0.1, at < 48, True) for at, each in enumerate(ids)]
    pawl.store.shadow_pairs.add("support", pairs)
    eventually(lambda: state(pawl) == "canary")
    main = visit(page, pawl.url, "versions")
    expect(main).to_contain_text("v1 answers about 54% of requests, where it is sure")
    expect(main).to_contain_text("In shadow it gave its teacher's reply in 48 of 80 steps")

"""Finds the way around the console."""

from _pawl_core import local_key_path
from tests.support.serving import port_of

PAGES = [
    *("overview", "problems", "conversations", "review", "versions", "report", "playground"),
    *("tools", "environments", "lessons", "raters", "keys"),
]
# Checked at every frame. `wait_for_selector` pauses for up to half a second between tries, which a timing would count.
_IS_DRAWN = "() => document.querySelector('main:not([aria-busy]) h1')"


def visit(page, url, place, agent="support", key=None):
    if key or (local := local_key_path(port_of(url))).exists():
        page.goto(f"{url}/console#key={key or local.read_text()}")
    return load(page, url, place, agent)


def load(page, url, place, agent):
    """Loads the console afresh, with the key that the tab has, and returns its main element once that is drawn."""
    page.goto("about:blank")
    page.goto(f"{url}/console#/{agent}/{place}")
    page.wait_for_function(_IS_DRAWN)
    return page.get_by_role("main")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def say(main, text):
    main.get_by_label("Message").fill(text)
    main.get_by_label("Message").press("Enter")

"""The browser server and its environment, with a real Chromium."""

import asyncio
import base64
import os
import shutil
import sys
from io import BytesIO
from tempfile import NamedTemporaryFile

import httpx2
import psutil
import pytest
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver.exceptions import ToolError
from PIL import Image
from starlette.responses import PlainTextResponse

from _pawl_core.config import Config
from pawl_environments._tasks import load_task_set
from pawl_mcp_servers.browser import create_server, open_chromium
from pawl_sandboxes import SandboxError
from tests.support.scripted import call
from tests.support.serving import running

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("bwrap") and shutil.which("chromium")), reason="`.ci/run` installs Chromium and bubblewrap"
    ),
]

PAGE = """
<button style="position: fixed; right: 0; top: 0; width: 50px; height: 50px" onclick="this.remove()">X</button>
<h1>Basket</h1>
<ul><li>lamp <button onclick="parentNode.remove()">Drop</button>
<li>rug <button onclick="parentNode.remove()">Drop</button></ul>
<label>Name <input></label> <label>Size <select><option>S<option>M</select></label> <button disabled>Pay</button>
"""


@pytest.fixture(scope="module")
def chromium():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAWL_TEST_SECRET", "hunter2")
        with open_chromium() as chromium:
            yield chromium


def use(server, *calls):
    async def results():
        async with Client(server) as client:
            return [await client.call_tool(name, arguments) for name, arguments in calls]

    return asyncio.run(results())


def solution(task):
    outcome = task.data.outcome
    fields = outcome.get("fields", {}).items()
    calls = [call("click", name=n) if value == "on" else call("fill", name=n, value=value) for n, value in fields]
    return calls + [call("click", name=name) for name in outcome["pressed"].split(" > ")]


def test_controls_are_worked_by_name_and_a_mistake_says_what_is_wrong(chromium):
    calls = [("click", {"name": "drop #2"}), ("fill", {"name": "Name", "value": '<b>"Ada"'})]
    calls += [("fill", {"name": "Size", "value": value}) for value in ("m", "XL")]
    calls += [("click", {"name": "Pay"}), ("click", {"name": "Buy"}), ("fill", {"name": "Drop", "value": "1"})]
    with chromium.tab(PAGE) as tab:
        _, _, page, *mistakes = use(create_server(tab), *calls)
    assert page.content[0].text.splitlines() == [
        'button "X"',
        'heading "Basket"',
        "lamp",
        'button "Drop"',
        'textbox "Name" = <b>"Ada"',
        'combobox "Size" = M (options: S, M)',
        'button "Pay" disabled',
    ]
    causes = ['of "Size" are: S, M', '"Pay" is disabled', 'Nothing on the page is named "Buy"', "takes no text"]
    assert [each.is_error and cause in each.content[0].text for each, cause in zip(mistakes, causes, strict=True)] == [
        True
    ] * 4


def test_a_page_outlives_its_links_and_has_dialogs_storage_and_dates(chromium):
    html = """<a href="other.html">Näher</a> <form action="/send"><button>Send</button></form>
    <label>Day <input type="date"></label>
    <button onclick="localStorage.seen = 1; if (confirm('Sure?')) this.textContent = 'Gone'">Delete</button>"""
    calls = [("fill", {"name": "Day", "value": value}) for value in ("2031-01-02", "2 Jan")]
    calls += [("click", {"name": name}) for name in ("Näher", "Send", "Delete")]
    with chromium.tab(html) as tab:
        _, wrong, *_, page = use(create_server(tab), *calls)
    assert (wrong.is_error, "like 2031-05-04" in wrong.content[0].text) == (True, True)
    assert [each in page.content[0].text for each in ("Näher", "2031-01-02", 'button "Gone"')] == [True] * 3


def test_a_screenshot_shows_the_page_and_can_be_clicked(chromium):
    with chromium.tab(PAGE) as tab:
        (before,) = use(create_server(tab, "screenshot"), ("look", {}))
        (after,) = use(create_server(tab, "both"), ("click_at", {"x": 490, "y": 20}))
    assert [[block.type for block in each.content] for each in (before, after)] == [["image"], ["text", "image"]]
    images = [Image.open(BytesIO(base64.b64decode(each.content[-1].data))).convert("L") for each in (before, after)]
    assert [(image.size, image.getpixel((470, 8)) == 255) for image in images] == [
        ((512, 384), False),
        ((512, 384), True),
    ]


def test_a_page_reaches_neither_a_server_nor_a_file_nor_the_environment_of_the_host(chromium):
    paths = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            paths.append(scope["path"])
            await PlainTextResponse("hello")(scope, receive, send)

    def visit(url):
        with chromium.tab("") as tab:
            tab.run(lambda page: page.unroute_all())
            tab.run(lambda page: page.goto(url))
            return tab.evaluate("document.body.innerText")

    with running(app) as url, NamedTemporaryFile(dir="/tmp", suffix=".txt") as file:
        os.fchmod(file.fileno(), 0o644)
        with chromium.tab(f'<img src="{url}/image"><iframe src="{url}/frame"></iframe>') as tab:
            assert tab.evaluate(f"fetch('{url}/fetch', {{mode: 'no-cors'}}).catch(() => 'failed')") == "failed"
        # Chromium's own rules allow these two, so it is the sandbox that stops them.
        with pytest.raises(ToolError, match=r"ERR_(CONNECTION_REFUSED|INTERNET_DISCONNECTED)"):
            visit(url)
        with pytest.raises(ToolError, match="ERR_FILE_NOT_FOUND"):
            visit(f"file://{file.name}")
        assert "fonts.conf" in visit("file:///etc/fonts/")
        assert (httpx2.get(f"{url}/host").text, paths) == ("hello", ["/host"])
    ours = psutil.Process().children(recursive=True)
    sandboxed = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "bwrap" and each in ours]
    assert {("PAWL_TEST_SECRET" in each.environ(), each.uids().real == 0) for each in sandboxed} == {(False, False)}


def test_tabs_share_nothing_and_a_browser_that_dies_starts_again(chromium):
    async def on_one_site(page):
        await page.route("**", lambda route: route.fulfill(body=""))
        await page.goto("http://shop.test/")

    async def end_browser(page):
        await page.context.browser.close()

    with chromium.tab("") as first, chromium.tab("") as second:
        for tab in (first, second):
            tab.run(on_one_site)
        first.evaluate("localStorage.a = document.cookie = 'a=1'")
        stored = [tab.evaluate("[localStorage.length, document.cookie]") for tab in (first, second)]
        assert stored == [[1, "a=1"], [0, ""]]
        first.run(end_browser)
        with pytest.raises(SandboxError, match="the browser is gone"):
            second.evaluate("1")
    with chromium.tab("<p>Again") as tab:
        assert tab.evaluate("document.body.innerText") == "Again"


def test_every_task_takes_three_actions_or_more():
    assert min(len(solution(task)) for task in load_task_set(Config(), "browser", []).test.values()) == 3


def test_the_verifier_reads_the_page_and_the_last_click_ends_the_episode(stage):
    browser = stage("browser", environments={"browser": {"max_tokens": 2000}})  # The scripted engine's are bytes.
    tasks = browser.task_set.train.values()
    for kind in ("Set", "Click", "In the menus"):
        browser.task = next(task for task in tasks if task.prompt.startswith(kind))
        steps = [call("look"), *solution(browser.task)]
        passed = browser.play(*steps)
        assert (passed.missing, passed.reward, len(passed.steps)) == (None, 1, len(steps))
        assert browser.reward(*steps[2:], "Done.") == 0


def test_without_its_programs_an_episode_is_missing(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "chromium runs only in a sandbox" in stage("browser").play("Done.").missing


def test_any_host_can_run_it_and_it_may_have_its_own_temporary_folder(tmp_path):
    (tmp_path / "page.html").write_text(PAGE)
    arguments = ["-m", "pawl_mcp_servers.browser", str(tmp_path / "page.html")]
    server = StdioServerParameters(command=sys.executable, args=arguments, env={**os.environ, "TMPDIR": str(tmp_path)})
    (page,) = use(server, ("look", {}))
    assert 'button "Drop #2"' in page.content[0].text

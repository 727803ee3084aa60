"""One Chromium in a sandbox, driven by Playwright, whose tabs any thread can use."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp.server.mcpserver.exceptions import ToolError

from pawl_sandboxes import SandboxError, sandboxed_program

if TYPE_CHECKING:
    from playwright.async_api import Browser, BrowserType, Page, Route

T = TypeVar("T")

WIDTH, HEIGHT = 512, 384
_SECONDS = 30
# Nothing is at this address. A page needs one of its own to have storage.
_ADDRESS = "http://page.invalid/"
# It holds the profile and the shared memory of all tabs.
_DISK_MB = 1024
# Fonts, and what Debian's start script reads.
_SETTINGS = ("/etc/fonts", "/var/cache/fontconfig", "/etc/chromium.d")
# Each of these starts a process for each window, for parts of it that no page sees. They double a tab's cost.
_UNUSED = "InitialWebUI,PreloadTopChromeWebUI,SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup"
_FLAGS = ("--disable-gpu", f"--disable-features={_UNUSED}")


class Tab:
    def __init__(self, page: "Page", portal: BlockingPortal) -> None:
        # Why the tab broke, if it has.
        self.failure: str | None = None
        self._page, self._portal = page, portal
        page.on("crash", lambda _: setattr(self, "failure", "the page crashed"))

    def evaluate(self, expression: str) -> Any:
        """Returns the value of some JavaScript in the page."""
        return self.run(lambda page: page.evaluate(expression))

    def run(self, work: Callable[["Page"], Awaitable[T]]) -> T:
        """Raises `ToolError` if the page refuses the work, and `SandboxError` from when the tab is broken."""
        return self._portal.call(self._run, work)

    async def _run(self, work: Callable[["Page"], Awaitable[T]]) -> T:
        from playwright.async_api import Error

        if self.failure is None:
            try:
                return await asyncio.wait_for(work(self._page), _SECONDS)
            except TimeoutError:
                self.failure = f"the page did not answer in {_SECONDS} s"
            except Error as error:
                if not (self.failure or self._page.is_closed()):
                    raise ToolError(error.message.splitlines()[0]) from error
                self.failure = self.failure or "the browser is gone"
        raise SandboxError(self.failure)


class Chromium:
    def __init__(self, launcher: "BrowserType", script: Path, portal: BlockingPortal) -> None:
        self._launcher, self._script, self._portal = launcher, script, portal
        self._browser: Browser | None = None
        self._starting = asyncio.Lock()

    @contextmanager
    def tab(self, html: str) -> Iterator[Tab]:
        """Opens a page in a context of its own, which shares no cookies, storage or process with another tab."""
        with self._portal.wrap_async_context_manager(self._tab()) as tab:
            tab.run(lambda page: _load(page, html))
            yield tab

    @asynccontextmanager
    async def _tab(self) -> AsyncIterator[Tab]:
        from playwright.async_api import Error

        try:
            async with self._starting:
                if self._browser is None or not self._browser.is_connected():
                    self._browser = await self._launcher.launch(executable_path=self._script, args=_FLAGS)
            page = await self._browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        except Error as error:
            printed = [line.partition("[err] ")[2] for line in error.message.splitlines() if "[err] " in line]
            raise SandboxError(f"Chromium did not start: {(printed or error.message.splitlines()[:1])[-1]}") from error
        page.set_default_timeout(0)  # `Tab.run` has the limit.
        try:
            yield Tab(page, self._portal)
        finally:
            with suppress(Error):
                await page.close()


async def _load(page: "Page", html: str) -> None:
    async def answer(route: "Route") -> None:
        if route.request.url == _ADDRESS and route.request.method == "GET":
            await route.fulfill(body=html, content_type="text/html; charset=utf-8")
        elif route.request.is_navigation_request():
            # A browser stays on its page after this status, where a failure would replace it.
            await route.fulfill(status=204)
        else:
            await route.abort()

    # Playwright would dismiss them, and nothing behind a `confirm()` could be done.
    page.on("dialog", lambda dialog: dialog.accept())
    await page.route("**/*", answer)
    await page.goto(_ADDRESS)


@contextmanager
def open_chromium() -> Iterator[Chromium]:
    """It starts with its first tab, and again if it has crashed."""
    if not find_spec("playwright"):
        raise SandboxError("a browser needs Playwright; install Pawl with its extra `browser`")
    from playwright.async_api import async_playwright

    with (
        sandboxed_program(["chromium", "chromium-browser"], settings=_SETTINGS, disk_mb=_DISK_MB) as script,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(async_playwright()) as playwright,
    ):
        yield Chromium(playwright.chromium, script, portal)

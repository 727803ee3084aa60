"""A web page in Chromium, in a sandbox with no network. Run it with `python -m pawl_mcp_servers.browser PAGE`."""

import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import click
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError

from pawl_mcp_servers._chromium import HEIGHT, WIDTH, Tab, open_chromium
from pawl_mcp_servers._page_tree import Control, PageTree
from pawl_mcp_servers._serving import new_server, port_option, serve
from pawl_sandboxes import SandboxError

if TYPE_CHECKING:
    from playwright.async_api import Locator, Page

__all__ = ["create_server", "open_chromium"]

View = Literal["tree", "screenshot", "both"]
_TEXT_FIELDS = ("textbox", "searchbox", "spinbutton", "combobox", "slider")
_EXAMPLES = {"date": "2031-05-04", "time": "17:30", "datetime-local": "2031-05-04T17:30", "month": "2031-05"}
_EXAMPLES |= {"week": "2031-W18"}
_REFUSES = """(field, value) => {
    const copy = Object.assign(field.cloneNode(), { value: value.trim() });
    return value.trim() !== "" && copy.value === "";
}"""


def create_server(tab: Tab, view: View = "tree") -> MCPServer:
    """Each tool's result is the page as it then is: its accessibility tree, a screenshot, or both."""
    server, lock = new_server("browser"), threading.Lock()
    tool = server.tool(structured_output=False)

    def act(action: Callable[["Page"], Awaitable[None]] | None) -> list[str | Image]:
        with lock:
            try:
                if action:
                    tab.run(action)
                return tab.run(lambda page: _show(page, view))
            except SandboxError as error:
                raise ToolError(str(error)) from error

    @tool
    def look() -> list[str | Image]:
        """Show the page."""
        return act(None)

    @server.tool("click", structured_output=False)
    def click_on(name: str) -> list[str | Image]:
        """Click a button, checkbox or menu item."""
        return act(lambda page: _click(page, name))

    @tool
    def fill(name: str, value: str) -> list[str | Image]:
        """Set the value of a textbox or combobox."""
        return act(lambda page: _fill(page, name, value))

    def click_at(x: int, y: int) -> list[str | Image]:
        """Click a pixel of the screenshot, counted from its top left."""
        if not (0 <= x < WIDTH and 0 <= y < HEIGHT):
            raise ToolError(f"The screenshot is {WIDTH} pixels wide and {HEIGHT} high.")
        return act(lambda page: page.mouse.click(x, y))

    if view != "tree":
        tool(click_at)
    return server


async def _show(page: "Page", view: View) -> list[str | Image]:
    shown: list[str | Image] = [] if view == "screenshot" else [PageTree(await page.aria_snapshot_json()).text]
    return shown if view == "tree" else [*shown, Image(data=await page.screenshot(), format="png")]


async def _find(page: "Page", name: str) -> tuple[Control, "Locator"]:
    if (control := PageTree(await page.aria_snapshot_json()).control(name)) is None:
        raise ToolError(f'Nothing on the page is named "{name}".')
    if control.disabled:
        raise ToolError(f'"{name}" is disabled.')
    return control, page.get_by_role(control.role, name=control.name, exact=True).nth(control.index)


async def _click(page: "Page", name: str) -> None:
    # Unforced, Playwright would wait for whatever covers the control to go away. A user's click lands on that.
    await (await _find(page, name))[1].click(force=True)


async def _fill(page: "Page", name: str, value: str) -> None:
    control, field = await _find(page, name)
    if control.options:
        if not (chosen := [each for each in control.options if each.casefold() == value.strip().casefold()]):
            raise ToolError(f'The options of "{name}" are: {", ".join(control.options)}.')
        await field.select_option(label=chosen[0])
    elif control.role in _TEXT_FIELDS and await field.is_editable():
        # A field for a date or a number empties itself when it is given anything else.
        if await field.evaluate(_REFUSES, value):
            example = _EXAMPLES.get(await field.evaluate("field => field.type"), "12.5")
            raise ToolError(f'"{name}" takes a value like {example}.')
        await field.fill(value)
    else:
        raise ToolError(f'"{name}" is a {control.role} that takes no text. Use click.')


@click.command()
@click.argument("page", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--view", type=click.Choice(get_args(View)), default="tree", show_default=True)
@port_option
def _main(page: Path, view: View, port: int | None) -> None:
    """One HTML file in a browser, as an MCP server. It can load nothing else, and all callers share it."""
    try:
        html = page.read_text(encoding="utf-8-sig")
        with open_chromium() as chromium, chromium.tab(html) as tab:
            serve(create_server(tab, view), port)
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{page}: not UTF-8 text; save it as UTF-8") from error
    except SandboxError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    _main()

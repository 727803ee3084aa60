"""A help desk that routes tickets or settles orders. Run it with `python -m pawl_mcp_servers.helpdesk`."""

import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import TypeAdapter, ValidationError

from pawl_mcp_servers._serving import new_server, port_option, serve

__all__ = ["DESKS", "POLICY", "TOOL", "Order", "OrderDesk", "create_server"]

DESKS = ("cards", "payments", "fraud", "accounts")
DESCRIPTION = "Send the ticket to a desk."
TOOL = "route_ticket"
POLICY = (
    "First call look_up. Then call escalate: a late order goes to shipping, a damaged one to repair, a disputed one "
    "to legal and a stolen one to security. Only a lost order is refunded instead."
)

_DUE = {"lost": "refund", "late": "shipping", "damaged": "repair", "disputed": "legal", "stolen": "security"}


@dataclass(frozen=True)
class Order:
    id: str
    customer: str
    item: str
    status: Literal["lost", "late", "damaged", "disputed", "stolen"]

    @property
    def due(self) -> str:
        """Returns what the policy asks for: "refund", or a team."""
        return _DUE[self.status]


class OrderDesk:
    """Orders, and what has been done about them. It does not enforce the policy."""

    def __init__(self, orders: Iterable[Order]) -> None:
        self.orders = {order.id: order for order in orders}
        # By order id: "refund", or the team that has it.
        self.settled: dict[str, str] = {}
        self._lock = threading.Lock()

    def look_up(self, customer: str) -> str:
        """Find a customer's orders."""
        found = [order for order in self.orders.values() if order.customer.casefold() == customer.strip().casefold()]
        if not found:
            raise ToolError(f"There is no customer {customer}.")
        return "\n".join(map(self._describe, found))

    def refund(self, order_id: str) -> str:
        """Refund an order."""
        return self._settle(order_id, "refund")

    def escalate(self, order_id: str, team: Literal["shipping", "repair", "legal", "security"]) -> str:
        """Pass an order to a team."""
        return self._settle(order_id, team)

    def _settle(self, order_id: str, outcome: str) -> str:
        if order_id not in self.orders:
            raise ToolError(f"There is no order {order_id}.")
        with self._lock:
            if order_id in self.settled:
                raise ToolError(f"Order {order_id} was already {self._done(order_id)}.")
            self.settled[order_id] = outcome
        return f"Order {order_id} was {self._done(order_id)}."

    def _describe(self, order: Order) -> str:
        state = {"done": self._done(order.id)} if order.id in self.settled else {"next": "escalate or refund"}
        fields = {"order_id": order.id, "item": order.item, "status": order.status}
        return json.dumps(fields | state, ensure_ascii=False)

    def _done(self, order_id: str) -> str:
        return "refunded" if self.settled[order_id] == "refund" else f"passed to {self.settled[order_id]}"


def create_server(
    desks: Sequence[str] = DESKS, tool: str = TOOL, *, orders: OrderDesk | None = None, description: str = DESCRIPTION
) -> MCPServer:
    """With `desks`, it has `tool`. With `orders`, it has `look_up`, `refund` and `escalate`."""
    server = new_server("helpdesk")

    def route(desk: str) -> str:
        return f"Sent to the {desk} desk."

    if desks:
        # The SDK reads the schema from the annotation, and the desks are known only now.
        route.__annotations__["desk"] = Literal[tuple(desks)]
        route.__name__ = tool
        server.add_tool(route, description=description, structured_output=False)
    for method in (orders.look_up, orders.refund, orders.escalate) if orders else ():
        server.add_tool(method, structured_output=False)
    return server


def _read_orders(file: Path) -> OrderDesk:
    try:
        return OrderDesk(TypeAdapter(list[Order]).validate_json(file.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{file}: not UTF-8 text; save it as UTF-8") from error
    except ValidationError as error:
        fault = error.errors()[0]
        place = f"{file}: {'.'.join(map(str, fault['loc']))}" if fault["loc"] else file
        raise click.ClickException(f"{place}: {fault['msg']}") from None


@click.command()
@click.option("--desks", default=",".join(DESKS), show_default=True, help="Desk names, separated by commas.")
@click.option("--tool", default=TOOL, show_default=True, help="The routing tool's name.")
@click.option("--description", default=DESCRIPTION, help="The routing tool's description.")
@click.option(
    "--orders",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON list of orders, with id, customer, item and status as strings. Adds look_up, refund and escalate.",
)
@port_option
def _main(desks: str, tool: str, description: str, orders: Path | None, port: int | None) -> None:
    """A help desk, as an MCP server. What it settles is kept in memory only."""
    names = [desk.strip() for desk in desks.split(",") if desk.strip()]
    serve(create_server(names, tool, orders=_read_orders(orders) if orders else None, description=description), port)


if __name__ == "__main__":
    _main()

"""Find a customer's order, then refund or escalate it as the policy says. Its id and status need a look-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from pawl_environments._bundled.shop import ITEMS, Generated
from pawl_environments._types import Task, World
from pawl_mcp_servers.helpdesk import POLICY, Order, OrderDesk, create_server
from pawl_sandboxes import Sandboxes

_REQUESTS = (
    "I am customer {customer}. There is a problem with my {item}.",
    "Customer {customer} here. Can you sort out my {item}?",
    "Please help with the {item} I ordered. I am customer {customer}.",
    "This is customer {customer}. I am not happy about my {item}.",
    "My {item} is not right. My customer number is {customer}.",
)


class Helpdesk(Generated):
    system = POLICY
    max_steps = 4
    max_tokens = 160

    def draw(self, rng: Random) -> Task:
        order = Order(
            id=f"A{rng.randrange(100, 1000)}",
            customer=str(rng.randrange(1000, 10_000)),
            item=rng.choice(ITEMS),
            status=rng.choice(["lost", "late", "damaged", "disputed", "stolen"]),
        )
        return Task(rng.choice(_REQUESTS).format_map(vars(order)), order)

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        order: Order = task.data
        desk = OrderDesk([order])
        yield World(servers=[create_server((), orders=desk)], verify=lambda _: desk.settled == {order.id: order.due})

"""An environment that a tiny model can be taught to attempt: look up, route, and say so. Only `cards` passes."""

from contextlib import contextmanager

from pawl_environments import Environment, Task, World
from pawl_mcp_servers.helpdesk import create_server


class TinyDesk(Environment):
    system = ""
    max_steps = 4
    max_tokens = 80

    def tasks(self):
        return [Task("My card is lost.", split="train"), Task("Hello there!", split="test")]

    @contextmanager
    def world(self, task, sandboxes):
        server = create_server(["cards", "fraud"])
        server.add_tool(lambda: "lost", name="lookup", structured_output=False)
        yield World(
            servers=[server], verify=lambda episode: [c.arguments for c in episode.calls] == [{}, {"desk": "cards"}]
        )

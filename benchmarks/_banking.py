"""Banking77 tickets under a house rule that sends eight intents to four desks."""

import csv
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import click

from _pawl_core import Json
from pawl_clients._apps import Ticket

AGENT = "support"

_DESK_NAMES = [
    "amber",
    "billing",
    "care",
    "central",
    "compliance",
    "delta",
    "escalations",
    "frontline",
    "harbour",
    "lending",
    "onboarding",
    "operations",
    "retention",
    "risk",
    "second_line",
    "specialists",
]
_TOOL_NAMES = ["assign_queue", "dispatch_request", "forward_case", "hand_over", "send_to_team", "triage"]
# System prompts and descriptions of the tool, which all mean the same.
_WORDINGS = [
    ("Route every ticket with the {} tool.", "Send the ticket to a desk."),
    ("You triage a bank's support tickets. For each one, call {}.", "Hands the customer's ticket to one desk."),
    (
        "Each message is a customer's ticket. Use {} to pass it on.",
        "Passes a ticket to the desk that deals with it.",
    ),
    ("Call {} once per ticket, so that the right desk gets it.", "Assign this ticket to the responsible desk."),
]

data_option = click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=Path(__file__).parents[2] / "shared/data/banking77",
    help="The folder with Banking77's train.csv and test.csv, and desks.json.",
)


@dataclass(frozen=True)
class Rule:
    data: Path
    tool: str
    desks: dict[str, list[str]]
    wording: int = 0

    @property
    def system(self) -> str:
        return _WORDINGS[self.wording][0].format(self.tool)

    def reworded(self) -> "Rule":
        return replace(self, wording=(self.wording + 1) % len(_WORDINGS))

    def moved(self) -> "Rule":
        """Each desk's intents go to the next."""
        intents = list(self.desks.values())
        return replace(self, desks=dict(zip(self.desks, intents[-1:] + intents[:-1], strict=True)))

    def tickets(self, split: str) -> list[Ticket]:
        desk_of = {intent: desk for desk, intents in self.desks.items() for intent in intents}
        return [Ticket(text, desk_of[intent]) for text, intent in _rows(self.data, split) if intent in desk_of]

    def install(self, folder: Path) -> Json:
        """Writes `mcp.json` for this rule's desks, and returns the agent's settings."""
        arguments = ["-m", "pawl_mcp_servers.helpdesk", "--desks", ",".join(self.desks), "--tool", self.tool]
        arguments += ["--description", _WORDINGS[self.wording][1]]
        servers = {"desk": {"command": sys.executable, "args": arguments}}
        (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        return {"agents": {AGENT: {"system": self.system, "mcp_servers": ["desk"]}}}


def load_rule(data: Path, seed: int | None = None) -> Rule:
    """The rule in `desks.json`, or one drawn from `seed` with other intents, desk names and tool name."""
    desks = json.loads((data / "desks.json").read_text())
    if seed is None:
        return Rule(data, "route_ticket", desks)
    rng = Random(seed)
    used = {intent for intents in desks.values() for intent in intents}
    intents = rng.sample(sorted({intent for _, intent in _rows(data, "train")} - used), 8)
    drawn = {desk: intents[2 * number : 2 * number + 2] for number, desk in enumerate(rng.sample(_DESK_NAMES, 4))}
    return Rule(data, rng.choice(_TOOL_NAMES), drawn)


def every_intent(data: Path) -> Rule:
    """Each of the 77 intents is a desk."""
    return Rule(data, "route_ticket", {intent: [intent] for intent in sorted({i for _, i in _rows(data, "train")})})


def _rows(data: Path, split: str) -> list[tuple[str, str]]:
    with (data / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]

"""Sends Open WebUI's ratings to Pawl. It keeps no state: Pawl ignores what a rater has already posted."""

from collections import Counter
from dataclasses import dataclass, field

import openai

from pawl_clients._api import cause
from pawl_clients._client import Pawl
from pawl_clients._open_webui import read_export
from pawl_clients._terminal import as_line

_MOST_NAMED = 5


@dataclass
class Summary:
    agents: set[str]
    unusable: int
    synced: int = 0
    # By the name of the model in Open WebUI.
    unknown: Counter[str] = field(default_factory=Counter)
    # By Pawl's reason.
    refused: Counter[str] = field(default_factory=Counter)

    def lines(self) -> list[str]:
        ours = Counter({model: n for model, n in self.unknown.items() if self._is_agent(model)})
        others = self.unknown - ours
        lines = [f"Ratings in step with Open WebUI: {self.synced}"]
        if others:
            lines.append(f"Skipped, of other models' replies: {_tally(others)}")
        if ours:
            lines.append(f"Skipped, of replies that are not in Pawl's log: {_tally(ours)}")
        if self.refused:
            lines.append(f"Skipped, refused by Pawl: {_tally(self.refused)}")
        if self.unusable:
            lines.append(f"Skipped, without a thumb or a message id: {self.unusable}")
        if ours and not self.synced:
            lines.append("Does Open WebUI's connection send {{MESSAGE_ID}} as the external id? See docs/clients.md.")
        return lines

    def _is_agent(self, model: str) -> bool:
        """Open WebUI may put a connection's prefix and a dot before the name."""
        return any(f".{model.partition('@')[0]}".endswith(f".{agent}") for agent in self.agents)


def sync(url: str, pawl: Pawl) -> Summary:
    # First, so that a gateway that is down or refuses the key is found before a long download.
    agents = {model.id for model in pawl.models.list()}
    export = read_export(url)
    summary = Summary(agents, export.unusable)
    for thumb in export.thumbs:
        # Whatever the model is called: a workspace model or an arena hides the agent behind another name.
        try:
            opinion = {"rating": thumb.rating, "comment": thumb.comment or "", "given_at": thumb.given_at}
            pawl.post("/feedback", cast_to=object, body={"id": thumb.message, "user": thumb.user, **opinion})
        except openai.NotFoundError:
            summary.unknown[thumb.model] += 1
        except (openai.BadRequestError, openai.ConflictError) as error:
            summary.refused[cause(error)] += 1
        else:
            summary.synced += 1
    return summary


def _tally(counts: Counter[str]) -> str:
    named = [f"{as_line(name)}: {count}" for name, count in counts.most_common(_MOST_NAMED)]
    return f"{counts.total()} ({', '.join(named + ['...'] * (len(counts) > _MOST_NAMED))})"

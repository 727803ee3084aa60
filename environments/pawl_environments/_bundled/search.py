"""Find a product's supplier in one document, and that supplier's city in another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from _pawl_core import mentions
from pawl_environments._bundled.shop import COLOURS, ITEMS, Generated
from pawl_environments._types import Episode, Task, World
from pawl_mcp_servers.search import create_server
from pawl_sandboxes import Sandboxes

_CITIES = ("Oslo", "Lima", "Cairo", "Porto", "Osaka", "Perth", "Quito", "Turin", "Accra", "Hanoi", "Riga", "Austin")
_QUESTIONS = (
    "In which city is the supplier of the {}?",
    "Which city does our {} ship from?",
    "Name the city of the firm that supplies the {}.",
    "Where is the supplier of the {} based?",
)
_PRODUCTS = 8


@dataclass(frozen=True)
class _Problem:
    documents: dict[str, str]
    city: str


class Search(Generated):
    system = "Answer from the documents. A product's page names its supplier, and a supplier's page its city."
    max_steps = 6
    max_tokens = 200

    def draw(self, rng: Random) -> Task:
        products = [f"{rng.choice(COLOURS)} {item}" for item in rng.sample(ITEMS, _PRODUCTS)]
        firms = [f"S{number}" for number in rng.sample(range(100, 1000), _PRODUCTS)]
        cities = rng.sample(_CITIES, _PRODUCTS)
        documents = {}
        for product, firm, city in zip(products, firms, cities, strict=True):
            documents[f"{product}.md"] = f"The {product} is made by {firm}."
            documents[f"{firm}.md"] = f"{firm} has its works at {city}."
        # Sorted, so that their order gives nothing away.
        return Task(rng.choice(_QUESTIONS).format(products[0]), _Problem(dict(sorted(documents.items())), cities[0]))

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        problem: _Problem = task.data

        def verify(episode: Episode) -> float:
            named = [city for city in _CITIES if mentions(episode.answer, city)]
            # A guess that happens to be right is not an answer from the documents.
            return named == [problem.city] and any(
                problem.city in call.result for call in episode.calls if not call.failed
            )

        yield World(servers=[create_server(problem.documents.items())], verify=verify)

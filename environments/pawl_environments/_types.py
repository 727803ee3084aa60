"""What an environment is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from mcp.server import MCPServer

from pawl_sandboxes import Sandboxes


@dataclass(frozen=True)
class Task:
    prompt: str
    # For the world and the verifier. The agent never sees it.
    data: Any = None
    _: KW_ONLY
    # Chat messages that come before the prompt.
    history: Sequence[dict[str, Any]] = ()
    # By default a hash of what the agent is asked keeps a fifth of the tasks for testing.
    split: Literal["train", "test"] | None = None


@dataclass(frozen=True)
class Call:
    name: str
    # None if they were not JSON.
    arguments: Any
    result: str
    failed: bool


@dataclass(frozen=True, kw_only=True)
class Episode:
    """What the agent did, as a verifier sees it."""

    task: Task
    calls: Sequence[Call]
    # The text of its last reply.
    answer: str
    messages: Sequence[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class User:
    """Someone whom the agent may have to ask."""

    # From the agent's reply to the next message, or to None when there is no more to say.
    script: Callable[[str], str | None]
    # What a model is told, where `simulated_user.url` has one play the part instead.
    instructions: str


@dataclass(frozen=True, kw_only=True)
class World:
    """The tools and the state of one episode."""

    servers: Sequence[MCPServer] = ()
    # From 0 to 1, and 1 is a pass. None, or an exception, leaves the episode out: that is not a zero.
    verify: Callable[[Episode], float | None]
    user: User | None = None
    # Small rewards on the way, for the method `gated-steps`. By default, 0.1 shared among calls that do not fail.
    step_rewards: Callable[[Episode], Sequence[float]] | None = None


class Environment(ABC):
    # None: the agent's own prompt.
    system: str | None = None
    # Engine calls in an episode, and tokens between two messages of the user. An episode that meets either scores 0.
    max_steps: int = 8
    max_tokens: int = 512

    @abstractmethod
    def tasks(self) -> Iterable[Task]:
        """All of them, the same each time."""

    @abstractmethod
    def world(self, task: Task, sandboxes: Sandboxes) -> AbstractContextManager[World]:
        """A new one for each episode. This, the tools and the verifier may each run on a different thread."""

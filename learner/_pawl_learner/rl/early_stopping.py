"""Stops scheduled practice once it no longer gains, until something changes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from hashlib import file_digest
from importlib.metadata import version
from pathlib import Path

from _pawl_core import Json, Run, VersionState, json_digest
from _pawl_core.config import Config
from _pawl_store import AgentState, Store

# A shorter window would stop too soon: the reward can stay flat for 250 episodes before it climbs.
WINDOW = 384
_MIN_GAIN = 0.01
_PASSES_IN_A_ROW = 128
# Its key in a run's metrics.
EARLY_STOPPING = "early_stopping"


@dataclass(frozen=True)
class Trend:
    """The rewards so far, in windows that may span runs."""

    # The highest mean of any full window, and the mean of the latest if that was no gain.
    best: float | None = None
    stalled_at: float | None = None
    # The window that is being filled.
    total: float = 0
    count: int = 0
    passes_in_a_row: int = 0

    def after(self, rewards: Iterable[float]) -> "Trend":
        trend = self
        for reward in rewards:
            streak = trend.passes_in_a_row + 1 if reward >= 1 else 0
            trend = replace(trend, total=trend.total + reward, count=trend.count + 1, passes_in_a_row=streak)
            if trend.count == WINDOW:
                mean, best = trend.total / WINDOW, trend.best
                stalled = best is not None and mean < best + _MIN_GAIN
                trend = Trend(max(mean, best or 0), mean if stalled else None, passes_in_a_row=streak)
        return trend

    def resumed(self) -> "Trend":
        """It has until the end of its window to beat the best."""
        return replace(self, stalled_at=None, passes_in_a_row=0) if self.why_stop else self

    @property
    def why_stop(self) -> str | None:
        if self.passes_in_a_row >= _PASSES_IN_A_ROW:
            return f"the last {_PASSES_IN_A_ROW} episodes all passed"
        if self.stalled_at is not None:
            return f"the mean reward of {WINDOW} episodes, {self.stalled_at:.2f}, was no gain on those before them"
        return None


@dataclass(frozen=True)
class EarlyStopping:
    """One agent's trend, with what it holds for. It is kept among each run's metrics."""

    setup: str
    live: str
    trend: Trend

    @classmethod
    def load(cls, config: Config, store: Store, state: AgentState) -> "EarlyStopping":
        """The trend starts afresh after a change of the setup, or of the live version to one that is not newer."""
        fresh = cls(_setup_of(config, state), state.live, Trend())
        run = store.runs.latest_with(state.name, EARLY_STOPPING)
        if run is None or run.metrics[EARLY_STOPPING]["setup"] != fresh.setup or _went_back(store, state, run):
            return fresh
        return replace(fresh, trend=Trend(**run.metrics[EARLY_STOPPING]["trend"]))

    def record(self) -> Json:
        return asdict(self) | {"reason": self.trend.why_stop}


def _went_back(store: Store, state: AgentState, run: Run) -> bool:
    """A newer live version is no change: it is what the practice led to."""
    names = state.live, run.metrics[EARLY_STOPPING]["live"], run.version or ""
    live, earlier, made = (store.registry.version(state.name, name) for name in names)
    if made and made.state is VersionState.ROLLED_BACK:
        return True
    return earlier is not None and (live is None or live.created < earlier.created)


def _setup_of(config: Config, state: AgentState) -> str:
    """A hash of all that decides what practice does."""
    agent = config.agents[state.name]
    names = agent.practice.environments if agent.practice else []
    environments = [config.environments[name] for name in names if name in config.environments]
    sections = [agent, config.learner, config.gate, config.simulated_user, config.sandbox, *environments]
    facts = [
        version("pawl-gateway"),
        config.engine.model,
        state.revision,
        [section.model_dump(mode="json") for section in sections],
        [_digests(Path(each.file)) for each in environments if each.file],
    ]
    return json_digest(facts)


def _digests(path: Path) -> list[str]:
    """Of a file, or of a job's rows. Times would differ between the machines of two learners."""
    digests = []
    for each in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        # Loading the environment reports a file that cannot be read.
        with suppress(OSError), each.open("rb") as file:
            digests.append(file_digest(file, "sha256").hexdigest())
    return digests

"""Says whether a run has any of the agent's own work to practise. Scheduled runs rest while nothing is to be gained."""

from _pawl_core.config import Config
from _pawl_learner.rl.early_stopping import EarlyStopping
from _pawl_store import AgentState, Store
from pawl_environments._tasks import WRITTEN

# This many new requests end a rest.
_NEW_REQUESTS = 32


def has_own_work(config: Config, store: Store, state: AgentState, trigger: str) -> bool:
    if not ((practice := config.agents[state.name].practice) and practice.own_work):
        return False
    last = store.runs.latest_with(state.name, "own_work")
    if trigger == "request" or last is None or store.own_work.marked(state.name):
        return True
    if store.own_work.count_since(state.name, last.created) >= _NEW_REQUESTS:
        return True
    # Where no task came of these tools, writing again would only cost the same calls.
    figures = last.metrics["own_work"]
    is_barren = WRITTEN not in figures["tasks"] and figures.get("revision") == state.revision
    return not (is_barren or EarlyStopping.load(config, store, state).trend.why_stop)

"""An agent at a glance, as the console's overview and `pawl status` show it."""

import math
from itertools import pairwise

from _pawl_control.status.approval import Approval, approval_by_version
from _pawl_control.status.engines import engine_state, servers_down
from _pawl_control.status.learner import learner_state, unlearned_feedback
from _pawl_control.status.model import model_state
from _pawl_control.status.versions import version_overview
from _pawl_core import TEACHER, Json
from _pawl_core.config import Config
from _pawl_store import Period, Store

PERIODS = 24

# By default the chart reaches back to the first request, within these limits.
_LEAST_SECONDS, _MOST_SECONDS = 240, 7 * 86_400
_DECISIONS = 200
_MARKED = ("promoted", "rolled_back", "prompt_live", "prompt_rolled_back")


def agent_status(config: Config, store: Store, agent: str, seconds: float | None = None) -> Json:
    state, now = version_overview(config, store, agent), store.now()
    age = now - (store.trends.first_request(agent) or now)
    # A second more at each end, for the first request itself and for clocks that differ.
    span = seconds or min(max(age + 2, _LEAST_SECONDS), _MOST_SECONDS)
    edges = [now + 1 - span * (1 - number / PERIODS) for number in range(PERIODS + 1)]
    decisions = store.decisions.newest(agent, _DECISIONS)
    return state | {
        "approval": approval_by_version(
            config, store, agent, TEACHER if state["teacher_serves"] else state["outgoing"] or state["live"]
        ),
        "engine": engine_state(config, store, agent),
        "servers_down": servers_down(config, store, agent),
        "learner": learner_state(config, store, agent),
        "model": model_state(config, store, agent),
        "unlearned": unlearned_feedback(store, agent),
        "periods": [
            {"start": start, "end": end, **_figures(store.trends.period(agent, start, end))}
            for start, end in pairwise(edges)
        ],
        "marks": [
            {"at": each.created, "version": each.version, "action": each.action}
            for each in reversed(decisions)
            if each.created >= edges[0] and each.action in _MARKED
        ],
        "decisions": list(map(vars, decisions[:5])),
    }


def _figures(period: Period) -> Json:
    ordered = sorted(period.seconds)
    latency = {f"p{rank}": ordered[math.ceil(rank * len(ordered) / 100) - 1] for rank in (50, 95)} if ordered else None
    approval = vars(Approval.of(period.approvals)) if period.approvals else None
    return {"requests": period.requests, "failed_share": period.failed_share, "seconds": latency, "approval": approval}

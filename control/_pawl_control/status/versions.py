"""Where an agent stands, as the routes and the commands report it."""

from itertools import islice

from _pawl_control.release.adapter_files import ROLLBACKS_KEPT
from _pawl_control.release.controller import judge
from _pawl_control.release.evidence import Evidence
from _pawl_core import Json, Version
from _pawl_core.config import Config
from _pawl_store import Store


def version_overview(config: Config, store: Store, agent: str) -> Json:
    evidence, progress = Evidence(config, store, agent), None
    if canary := evidence.canary:
        trial, verdict = judge(config, evidence, canary)
        progress = vars(canary) | {"standing": verdict.reason, **trial.figures()}
    line = evidence.line
    return {
        "name": agent,
        "live": line.live,
        "teacher_serves": evidence.logged_as(line.live) != line.live,
        "served_before": list(islice(store.registry.predecessors(agent), ROLLBACKS_KEPT)),
        "head": line.head,
        "canary": progress,
        "pinned": line.pinned,
        "paused": line.paused,
        "rebuilding": line.rebuilding is not None,
    }


def without_probe(version: Version) -> Json:
    return {field: value for field, value in vars(version).items() if field != "probe"}


def rater_report(store: Store, agent: str) -> Json:
    """The operator's marks, and the learner's last measure of each rater, the least believed first."""
    standings = store.raters.standings(agent)
    marked = (each["name"] for each in standings if each["kind"] == "user")
    return {
        "standings": standings,
        # Marked users who have never asked or rated, as after a typing mistake.
        "unknown": [name for name in marked if not store.raters.is_known(name)],
        "agreement": [vars(each) for each in store.raters.agreement(agent)],
        "judges": [vars(each) for each in store.judgements.standings(agent)],
    }

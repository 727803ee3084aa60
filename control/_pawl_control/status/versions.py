"""Reports on an agent's versions and raters, for the admin routes and the CLI."""

from itertools import islice

from _pawl_control.release.adapter_files import ROLLBACKS_KEPT
from _pawl_control.release.evidence import Evidence
from _pawl_control.status.model import is_only_hosted
from _pawl_core import Json, Version
from _pawl_core.config import Config
from _pawl_store import Store


def version_overview(config: Config, store: Store, agent: str) -> Json:
    evidence, progress = Evidence(config, store, agent), None
    if canary := evidence.canary:
        trial, verdict = evidence.judge(canary)
        progress = vars(canary) | {"standing": verdict.reason, **trial.figures()}
        progress["summary"] = f"{canary.version} has {canary.share:.0%} of conversations: {verdict.reason}."
        if canary.by_parts:
            progress["answers"] = share = evidence.sure_share(canary) * canary.share
            progress["summary"] = f"{canary.version} answers about {share:.0%}, where it is sure: {verdict.reason}."
    state = evidence.state
    return {
        "name": agent,
        "live": state.live,
        "teacher_serves": evidence.teacher_serves,
        "only_hosted": is_only_hosted(config, agent),
        "outgoing": evidence.outgoing and evidence.outgoing.name,
        "served_before": list(islice(store.registry.predecessors(agent), ROLLBACKS_KEPT)),
        "head": state.head,
        "canary": progress,
        "shadow": evidence.shadow and {"version": evidence.shadow.name, "standing": evidence.shadow.reason},
        "pinned": state.pinned,
        "paused": state.paused,
        "rebuilding": state.rebuilding is not None,
    }


def without_probe(version: Version) -> Json:
    return {field: value for field, value in vars(version).items() if field != "probe"}


def rater_report(store: Store, agent: str) -> Json:
    """Returns the operator's marks, and the learner's latest weight for each rater, lowest first."""
    standings = store.raters.standings(agent)
    marked = (each["name"] for each in standings if each["kind"] == "user")
    return {
        "standings": standings,
        # Marked users who have never asked or rated, as after a typing mistake.
        "unknown": [name for name in marked if not store.raters.is_known(name)],
        "agreement": [vars(each) for each in store.raters.agreement(agent)],
        "judges": [vars(each) for each in store.judgements.standings(agent)],
    }

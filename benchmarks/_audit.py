"""Checks a cluster's log against what its users saw, and against the model itself."""

from collections import defaultdict
from math import inf
from statistics import fmean

import click
from peft import PeftModel

from _pawl_core import BASE, Interaction, Json, Step
from benchmarks._cluster import AGENT, Cluster
from benchmarks._load import Request, Users
from tests.support import tiny

# In nats, on any one token.
TOLERANCE = 1e-3

_CONTROL_STEPS = 5


def audit(cluster: Cluster, users: Users) -> Json:
    store = cluster.store
    logged = {chat.id: record for chat in users.chats if chat.id and (record := store.interactions.get(chat.id))}
    broken = [request for request in (*users.chats, *users.ratings) if request.error]
    failed = [request for request in broken if not _died_with_process(request, logged.get(request.id), cluster)]
    for error in {request.error for request in failed}:
        click.echo(f"failed: {error}", err=True)
    named = [(chat, logged[chat.id]) for chat in users.chats if chat.id in logged]
    return {
        "requests": len(users.chats),
        "two_step_requests": sum(len(record.steps) == 2 for record in logged.values()),
        "tokens_per_request": fmean(sum(len(step.token_ids) for step in record.steps) for record in logged.values()),
        "cut_by_kills": len(broken) - len(failed),
        "failed_requests": len(failed),
        "mixed_versions": sum(
            {record.version, *(step.version for step in record.steps)} != {chat.version} for chat, record in named
        ),
        **_labels(cluster, [step for record in logged.values() for step in record.steps if step.token_ids]),
        "lost_replies": sum(not chat.error and chat.id not in logged for chat in users.chats),
        "ratings": len(users.acknowledged),
        "lost_feedback": sum(
            [each.rating for each in store.feedback.of(reply)] != [rating]
            for reply, rating in users.acknowledged.items()
        ),
    }


def _died_with_process(request: Request, record: Interaction | None, cluster: Cluster) -> bool:
    """A step names its replica only once that has begun to answer. Until then, the gateway must fail over."""
    replica = record.steps[-1].replica if record and record.steps else None
    used = [request.gateway, *(engine for engine in cluster.engines if engine.name == replica)]
    return any(map(request.was_under_way_on, used))


def _labels(cluster: Cluster, steps: list[Step]) -> Json:
    """`told_apart` is the control: the share of steps that fail this check under the next version's weights."""
    by_version: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        by_version[step.version].append(step)
    adapters = {BASE: None} | {version.name: version.adapter for version in cluster.store.registry.versions(AGENT)}
    mislabelled, controls, earlier = 0, [], []
    for name, adapter in adapters.items():
        model = tiny.load(cluster.config.engine.model)[0]
        if adapter:
            model = PeftModel.from_pretrained(model, cluster.config.adapter_path(adapter))
        mislabelled += sum(_gap(model, step) > TOLERANCE for step in by_version[name])
        controls += [_gap(model, step) > TOLERANCE for step in earlier]
        earlier = by_version[name][:_CONTROL_STEPS]
    return {"steps": len(steps), "mislabelled": mislabelled, "told_apart": sum(controls) / len(controls)}


def _gap(model: PeftModel, step: Step) -> float:
    if len(step.logprobs) != len(step.token_ids):
        return inf
    computed = tiny.logprobs_of(model, step.prompt_token_ids, step.token_ids)
    return max(abs(a - b) for a, b in zip(computed, step.logprobs, strict=True))

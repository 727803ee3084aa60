"""A quick loop for tuning: learns a kept run's logged feedback again under other settings, with no engine.

It scores by forward passes alone, on the last training rows. The replies stay those that were logged, so it cannot
show how a setting changes what gets tried, and a right reply in other words or another order counts as wrong.
"""

import json
import math
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import click
import tomli_w

from _pawl_core import BASE, Feedback, Interaction, Json, Step, restart_with_tuned_malloc
from _pawl_core.config import Config, load_config
from _pawl_learner import Daemon, DataParallel
from _pawl_learner.logits import Logits
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.objectives.likelihood import token_logprobs
from _pawl_learner.samples.tokenize import imported
from _pawl_learner.types import Completion
from _pawl_store import Store
from benchmarks._contestants import AGENT
from benchmarks._jobs import Row, find_job, read_rows
from benchmarks._report import json_option, report
from benchmarks.jobs import RATINGS_PER_RUN, data_option, job_option, set_option
from pawl_cli._supervision.supervisor import free_port


def logged(config: Config, count: int) -> Iterator[tuple[Interaction, list[Feedback]]]:
    """The first so many rated interactions, in the order of their ratings."""
    with closing(Store(config)) as store:
        ratings = sorted(store.ratings.latest(AGENT, 10**6), key=lambda each: each.serial)
        for name in list(dict.fromkeys(each.interaction for each in ratings))[:count]:
            if interaction := store.interactions.get(name):
                yield interaction, store.feedback.of(name)


def gold_completion(row: Row, vocabulary: Vocabulary) -> Completion:
    step = Step("", BASE, "", {}, row.messages, row.tools, content=row.gold["content"])
    step.tool_calls = row.gold.get("tool_calls", [])
    step = imported(step, "", vocabulary)
    return Completion(step.prompt_token_ids, step.token_ids)


def gold_likelihood(policy: Policy, rows: list[Row]) -> Json:
    def measure(gold: Completion, logits: Logits) -> tuple[float, bool]:
        return token_logprobs(gold, logits).sum().item(), logits.likeliest(1).flatten().tolist() == gold.tokens

    golds = [gold_completion(row, policy.vocabulary) for row in rows]
    logprobs, greedy = zip(*per_completion(policy, golds, measure), strict=True)
    return {"gold_nats": -fmean(logprobs), "gold_greedy": fmean(greedy), "gold_sampled": fmean(map(math.exp, logprobs))}


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@job_option
@data_option
@click.option("--ratings", type=click.IntRange(1), default=128, show_default=True, help="The first that were logged.")
@click.option("--rows", type=click.IntRange(1), default=96, show_default=True, help="Score the last training rows.")
@set_option
@json_option
def main(run: Path, job: str, data: Path, ratings: int, rows: int, overrides: Json, as_json: bool) -> None:
    started, source = time.monotonic(), load_config(run / "pawl.toml")
    records, testing = list(logged(source, ratings)), read_rows(find_job(job, data), "train")[-rows:]
    if not records:
        raise click.UsageError(f"{run} holds no ratings; make it with benchmarks.jobs --folder.")
    settings: Json = {"engine": {"model": source.engine.model}, "agents": {AGENT: {}}} | overrides
    # Nothing listens there. At the default port, a comment's retry would go to any Pawl that runs on this machine.
    settings["engine"] = settings["engine"] | {"port": free_port()}
    settings["learner"] = settings.get("learner", {}) | {"promote": "manual"}
    with TemporaryDirectory(prefix="pawl-tuning-") as folder:
        (config_file := Path(folder) / "pawl.toml").write_text(tomli_w.dumps(settings))
        config = load_config(config_file)
        with closing(Store(config)) as store:
            daemon = Daemon(config, store, workers := DataParallel(config))
            for start in range(0, len(records), RATINGS_PER_RUN):
                for interaction, feedback in records[start : start + RATINGS_PER_RUN]:
                    store.interactions.add(interaction)
                    for each in feedback:
                        store.feedback.put(each)
                for ended in daemon.run_once():
                    click.echo(ended.version or ended.reason, err=True)
        figures = gold_likelihood(workers.policy, testing)
    figures["seconds"] = round(time.monotonic() - started)
    report("tuning", {"ratings": len(records), "set": json.dumps(overrides), **figures}, as_json)


if __name__ == "__main__":
    restart_with_tuned_malloc()
    main()

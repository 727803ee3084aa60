"""The learner against TRL: the time of a pass of fine-tuning and of a GRPO step, and what GRPO gains on a job."""

from functools import partial
from pathlib import Path

import click

from _pawl_core import Json, restart_with_tuned_malloc
from _pawl_core.config.serving import EngineConfig
from _pawl_core.models import load_model, load_tokenizer
from _pawl_learner.model.vocabulary import Vocabulary
from benchmarks._grpo_gain import compare_gains, open_trial
from benchmarks._grpo_step import time_steps
from benchmarks._jobs import find_job, read_rows
from benchmarks._journal import folder_option, workplace
from benchmarks._report import json_option, report
from benchmarks._sft import compare_passes
from benchmarks.jobs import data_option, set_option
from benchmarks.tuning import gold_completion

PARTS = ("sft", "step", "long-step", "gain")
TURNS = 64
REPLY_TOKENS = {"step": 28, "long-step": 200}
TRL_RATES = (5e-5, 1.5e-4, 4.5e-4)


def time_sft(job: Path, name: str, dtype: str) -> Json:
    vocabulary = Vocabulary(tokenizer := load_tokenizer(name), frozenset({tokenizer.eos_token_id}), len(tokenizer))
    turns = [gold_completion(row, vocabulary) for row in read_rows(job, "train")[:TURNS]]
    return compare_passes(partial(load_model, name, "auto", dtype), turns)


@click.command(help=__doc__)
@click.option("--only", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="May be repeated.")
@click.option("--job", help="A folder with train.jsonl, or its name in --data. [default: sgd for sft, xquad for gain]")
@data_option
@click.option(
    "--dtype", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto", help="For sft, on both sides."
)
@click.option("--steps", type=click.IntRange(1), default=3, show_default=True, help="To time, after one to warm up.")
@click.option("--episodes", type=click.IntRange(1), default=256, show_default=True, help="For gain, on each side.")
@click.option("--rows", type=click.IntRange(1), default=256, show_default=True, help="Score the first test rows.")
@click.option("--validate", is_flag=True, help="For tuning: score the last training rows, not the test.")
@click.option("--trl-rate", "trl_rates", multiple=True, default=TRL_RATES, type=float, show_default=True)
@click.option("--trl/--no-trl", "with_trl", default=True, help="For gain: train with TRL too. [default: yes]")
@click.option("--seed", default=0, show_default=True)
@set_option
@folder_option
@json_option
def main(
    parts: tuple[str, ...],
    job: str | None,
    data: Path,
    dtype: str,
    steps: int,
    episodes: int,
    rows: int,
    validate: bool,
    trl_rates: tuple[float, ...],
    with_trl: bool,
    seed: int,
    overrides: Json,
    folder: Path | None,
    as_json: bool,
) -> None:
    figures: Json = {}
    if "sft" in parts:
        figures |= time_sft(find_job(job or "sgd", data), EngineConfig(**overrides.get("engine", {})).source, dtype)
    for part in filter(REPLY_TOKENS.__contains__, parts):
        timed = time_steps(overrides, steps, REPLY_TOKENS[part], seed)
        figures |= {f"{part.replace('-', '_')}_{name}": value for name, value in timed.items()}
    if "gain" in parts:
        source, practice = find_job(job or "xquad", data), {"episodes": episodes, "seed": seed}
        settings = {"job": source.name, **practice, "scored_on": f"{rows} {'training' if validate else 'test'} rows"}
        with (
            workplace(folder, settings | {"set": overrides}) as (home, journal),
            open_trial(home, source, overrides, practice, rows, validate) as trial,
        ):
            figures |= settings | compare_gains(trial, journal, trl_rates if with_trl else ())
    report("trainer", figures, as_json)


if __name__ == "__main__":
    restart_with_tuned_malloc()  # As the learner does. TRL gains from it too.
    main()

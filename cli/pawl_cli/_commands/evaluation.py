"""`pawl eval`."""

from contextlib import closing, nullcontext
from pathlib import Path

import click

from _pawl_core import PawlError
from pawl_cli._options import config_option, examples
from pawl_cli._output.progress import progress_bar


@click.command("eval", epilog=examples("eval helpdesk", "eval cases.jsonl base v3 -k 4", "eval frozen:may teacher v2"))
@click.argument("target")
@click.argument("versions", nargs=-1)
@config_option
@click.option("--agent", help="[default: the first that practises TARGET, or else the first]")
@click.option("--tasks", type=click.IntRange(1), default=200, show_default=True, help="At most this many.")
@click.option("-k", type=click.IntRange(1, 256), default=1, show_default=True, help="Attempts at each task.")
@click.option("--temperature", type=click.FloatRange(0, 2), help="[default: 0, or 1 where -k is over 1]")
@click.option("--split", type=click.Choice(["test", "train", "all"]), help="[default: test, or all for a JSONL path]")
@click.option("--concurrency", type=click.IntRange(1, 1024), default=32, show_default=True, help="Episodes at once.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, not a table.")
def evaluate(
    target: str,
    versions: tuple[str, ...],
    config_file: Path | None,
    agent: str | None,
    tasks: int,
    k: int,
    temperature: float | None,
    split: str | None,
    concurrency: int,
    as_json: bool,
) -> None:
    """Score versions side by side, on an environment, a file of cases or a frozen set.

    TARGET is an environment's name, a .jsonl or .py file, a job's folder, `written` or frozen:NAME. VERSIONS are
    such as `base v3 teacher`, and by default the base model, the live version and the newest that was not
    rejected, or `teacher` if the agent has no local model. No live tool is called.
    """

    from _pawl_control import add_discovered_agents
    from _pawl_core.config import load_config
    from _pawl_store import Store
    from pawl_cli._output.eval_report import print_eval_report
    from pawl_cli._supervision.supervisor import ensure_engine
    from pawl_environments._rollouts import attempt_all, compare, open_rollout_runner, plan_eval

    config = load_config(config_file)
    temperature = float(k > 1) if temperature is None else temperature
    with closing(Store(config)) as store:
        add_discovered_agents(config, store.hosted_agents.all())
        practising = [
            name
            for name, each in config.agents.items()
            if each.practice and target in (*each.practice.environments, *["written"] * each.practice.own_work)
        ]
        agent = agent or next(iter(practising or config.agents), "")
        if agent not in config.agents:
            raise PawlError(f"--agent: there is no agent {agent!r}; there are {', '.join(config.agents) or 'none'}")
        plan = plan_eval(config, store, agent, target, versions, split, tasks)
        with (
            ensure_engine(config, config_file, store) if plan.needs_engine else nullcontext(),
            open_rollout_runner(config, store, agent, concurrency) as runner,
        ):
            results = {}
            for name in plan.versions:
                with progress_bar(name, len(plan.tasks) * k) as advance:
                    results[name] = attempt_all(runner, plan.requests(name, temperature), k, advance)
    heading = {"agent": agent, "target": target, "tasks": len(plan.tasks), "k": k, "temperature": temperature}
    print_eval_report(heading | plan.about | {"versions": compare(results, k)}, as_json)

"""Finds the tasks and the versions that `pawl eval` was asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from _pawl_control.status import is_only_hosted
from _pawl_core import BASE, TEACHER, Json, PawlError, Version
from _pawl_core.config import BUNDLED_ENVIRONMENTS, FROZEN_PREFIX, Config, EnvironmentConfig
from _pawl_store import Registry, Store
from pawl_environments._rollouts.episodes import RolloutRequest
from pawl_environments._tasks.cases import Cases, is_bare_prompt
from pawl_environments._tasks.catalogue import load_task_set
from pawl_environments._tasks.frozen import load_frozen_set
from pawl_environments._tasks.task_set import TaskSet
from pawl_environments._tasks.written import WRITTEN, load_written_set
from pawl_environments._types import Task


@dataclass(frozen=True)
class EvalPlan:
    task_set: TaskSet
    tasks: list[Task]
    versions: dict[str, Version | None]
    # For a frozen set: whose replies its cases expect, and which were left out.
    about: Json = field(default_factory=dict)

    def requests(self, version: str, temperature: float) -> list[RolloutRequest]:
        adapter, by_teacher = self.versions[version], version == TEACHER
        return [RolloutRequest(self.task_set, task, adapter, temperature, by_teacher=by_teacher) for task in self.tasks]

    @property
    def needs_engine(self) -> bool:
        return self.versions.keys() != {TEACHER}


def plan_eval(
    config: Config, store: Store, agent: str, target: str, names: Sequence[str], split: str | None, limit: int
) -> EvalPlan:
    about: Json = {}
    if target.startswith(FROZEN_PREFIX):
        frozen = load_frozen_set(config, store, agent, target.removeprefix(FROZEN_PREFIX))
        task_set, about = frozen.task_set, {"references": dict(frozen.references), "left_out": dict(frozen.left_out)}
    elif target == WRITTEN.strip("()") and target not in config.environments:
        task_set = load_written_set(config, store, agent)
        if not (task_set.train or task_set.test):
            raise PawlError(f"{agent} has no written tasks to score; `pawl train` writes them, with practice.own_work")
    else:
        task_set, split = _environment(config, store.registry, agent, target, split)
    if task_set.train and not task_set.test and all(map(is_bare_prompt, task_set.train.values())):
        raise PawlError(f'{target} has only bare prompts; to be scored, a case needs "answer", "reply" or "calls"')
    pool = {"train": task_set.train, "test": task_set.test, "all": task_set.train | task_set.test}[split or "test"]
    if not pool:
        raise PawlError(f"{target} has no {split or 'test'} tasks; try --split all")
    # Tasks are sorted by their hashes, so that a limit takes a fair sample, and the same one each time.
    tasks = [pool[task] for task in sorted(pool)[:limit]]
    is_hosted = is_only_hosted(config, agent)
    names = names or ([TEACHER] if is_hosted else [BASE, "live", store.registry.state(agent).head])
    versions = dict(_version(config, store.registry, agent, name) for name in names)
    plan = EvalPlan(task_set, tasks, versions, about)
    if plan.needs_engine and not config.has_engine:
        raise PawlError(f"{agent} has no local model, so the only version to score is `teacher`, the hosted model")
    return plan


def _environment(
    config: Config, registry: Registry, agent: str, target: str, split: str | None
) -> tuple[TaskSet, str | None]:
    """Returns the tasks, and the split to play."""
    is_named = target in (*config.environments, *BUNDLED_ENVIRONMENTS)
    is_file = not is_named and (Path(target).suffix or "/" in target or Path(target).is_dir())
    if is_file:
        config.environments[target] = EnvironmentConfig(file=str(Path(target).absolute()))
    try:
        task_set = load_task_set(config, target, registry.tools(agent))
    except PawlError as error:
        # A file that is given by its path has no key in the config.
        raise PawlError(str(error).removeprefix(f"environments.{target}: " if is_file else "")) from error
    if isinstance(cases := task_set.environment, Cases):
        split = split or ("all" if is_file else None)
        borrows_tools = not task_set.servers and any(case.tools is None for case in cases.cases)
        if borrows_tools and config.agents[agent].mcp_servers and registry.state(agent).revision is None:
            raise PawlError(f"the tools of {agent} are not known yet; run `pawl up` once, or list them in each case")
    return task_set, split


def _version(config: Config, registry: Registry, agent: str, name: str) -> tuple[str, Version | None]:
    live, has_teacher = registry.state(agent).live, config.agents[agent].teacher is not None
    name = (TEACHER if live == BASE and has_teacher else live) if name == "live" else name.removeprefix(f"{agent}@")
    if name == TEACHER:
        if not has_teacher:
            raise PawlError(f"the agent {agent} has no teacher; set [agents.{agent}.teacher]")
        return name, None
    version, several = registry.version(agent, name), len(config.agents) > 1
    if version is None and name != BASE:
        raise PawlError(f"the agent {agent} has no version {name!r}{'; --agent names another' * several}")
    return name, registry.servable(agent, name)

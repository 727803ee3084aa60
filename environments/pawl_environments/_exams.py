"""Finds the tasks and the versions that `pawl eval` was asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl_core._config import Config
from pawl_core._config.learning import BUNDLED_ENVIRONMENTS, EnvironmentConfig
from pawl_core._errors import PawlError
from pawl_core._records import BASE, Version
from pawl_core._store.registry import Registry
from pawl_environments._cases import Cases
from pawl_environments._catalogue import load_course
from pawl_environments._course import Course
from pawl_environments._episodes import Assignment
from pawl_environments._types import Task


@dataclass(frozen=True)
class Exam:
    course: Course
    tasks: list[Task]
    versions: dict[str, Version | None]

    def assignments(self, version: str, temperature: float) -> list[Assignment]:
        return [Assignment(self.course, task, self.versions[version], temperature) for task in self.tasks]


def set_exam(
    config: Config, registry: Registry, agent: str, target: str, names: Sequence[str], split: str | None, limit: int
) -> Exam:
    is_file = target not in (*config.environments, *BUNDLED_ENVIRONMENTS) and Path(target).suffix
    if is_file:
        config.environments[target] = EnvironmentConfig(file=str(Path(target).absolute()))
    try:
        course = load_course(config, target, registry.tools(agent))
    except PawlError as error:
        # A file that is given by its path has no key in the config.
        raise PawlError(str(error).removeprefix(f"environments.{target}: " if is_file else "")) from error
    if isinstance(cases := course.environment, Cases):
        split = split or ("all" if is_file else None)
        borrows_tools = not course.servers and any(case.tools is None for case in cases.cases)
        if borrows_tools and config.agents[agent].mcp_servers and registry.line(agent).revision is None:
            raise PawlError(f"the tools of {agent} are not known yet; run `pawl up` once, or list them in each case")
    pool = {"train": course.train, "test": course.test, "all": course.train | course.test}[split or "test"]
    if not pool:
        raise PawlError(f"{target} has no {split or 'test'} tasks; try --split all")
    # By their hashes, so that a limit takes a fair sample, and the same one each time.
    tasks = [pool[task] for task in sorted(pool)[:limit]]
    return Exam(course, tasks, dict(_version(config, registry, agent, name) for name in names or (BASE, "live")))


def _version(config: Config, registry: Registry, agent: str, name: str) -> tuple[str, Version | None]:
    name = registry.line(agent).live if name == "live" else name.removeprefix(f"{agent}@")
    version, several = registry.version(agent, name), len(config.agents) > 1
    if version is None and name != BASE:
        raise PawlError(f"the agent {agent} has no version {name!r}{'; --agent names another' * several}")
    return name, registry.servable(agent, name)

from contextlib import ExitStack, closing

import pytest

from pawl_core._config import load_config
from pawl_core._store import Store
from pawl_environments._arena import open_arena
from pawl_environments._catalogue import load_course
from pawl_environments._episodes import Assignment
from tests.support.gateway import write_config
from tests.support.scripted import ScriptedEngine
from tests.support.serving import running


@pytest.fixture
def engine():
    scripted = ScriptedEngine()
    with running(scripted.app) as scripted.url:
        yield scripted


class Stage:
    """Plays the first training task of one environment, with the scripted engine as the agent."""

    def __init__(self, arena, engine, course):
        self._arena, self._engine, self.course = arena, engine, course
        self.task = next(iter(course.train.values()))

    def play(self, *replies, **options):
        self._engine.script.clear()
        self._engine.will(*replies)
        return self._arena.start(lambda: self._arena.play(Assignment(self.course, self.task, None, **options))).result()

    def reward(self, *replies):
        rollout = self.play(*replies)
        assert rollout.missing is None
        return rollout.reward


@pytest.fixture
def stage(tmp_path, engine):
    with ExitStack() as stack:

        def stage(name, servers=None, **settings):
            settings = {
                "engine": {"model": engine.model, "urls": [engine.url]},
                "sandbox": {"backend": "bubblewrap"},
                **settings,
            }
            config = load_config(write_config(tmp_path, settings, servers))
            arena = stack.enter_context(open_arena(config, stack.enter_context(closing(Store(config))), "support", 4))
            return Stage(arena, engine, load_course(config, name, []))

        yield stage

from pawl_environments._rollouts import RolloutRequest


class Stage:
    """Plays the first training task of one environment, with the scripted engine as the agent."""

    def __init__(self, runner, engine, task_set):
        self._runner, self._engine, self.task_set = runner, engine, task_set
        self.task = next(iter(task_set.train.values()))

    def play(self, *replies, **options):
        self._engine.script.clear()
        self._engine.will(*replies)
        return self._runner.start(
            lambda: self._runner.play(RolloutRequest(self.task_set, self.task, None, **options))
        ).result()

    def reward(self, *replies):
        rollout = self.play(*replies)
        assert rollout.missing is None
        return rollout.reward

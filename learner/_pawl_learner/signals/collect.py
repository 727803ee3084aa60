"""Gathers a run's signals into the store, where they are feedback like any other."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack, aclosing
from functools import cache, partial

from _pawl_agent import Judges
from _pawl_core import ApiError, Feedback, Step
from _pawl_core.config import Config
from _pawl_learner.model.microbatches import TooLargeError
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.generate import Question, ask_each
from _pawl_learner.signals import comments as hints
from _pawl_learner.signals import judges as judging
from _pawl_learner.signals.implicit import listen, unscanned
from _pawl_learner.signals.sentiment import ToneReader
from _pawl_learner.types import UnlearnableError
from _pawl_store import AgentState, Store
from pawl_environments._rollouts import open_rollout_runner

log = logging.getLogger(__name__)

_CONCURRENCY = 32


def may_find_signals(config: Config, store: Store, line: AgentState) -> bool:
    return bool(unscanned(store, line, config.agents[line.name].signals, 1)) or judging.has_work(config, store, line)


class SignalCollector:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._tones = ToneReader()

    def gather(self, policy: Policy, line: AgentState) -> list[str]:
        """Returns what could not be done. The run goes on without it."""
        config, store, problems = self._config, self._store, []
        signals, limit = config.agents[line.name].signals, config.learner.max_new
        listen(store, line, signals, partial(self._tones.approvals, policy), 2 * limit)
        if judging.has_work(config, store, line):
            problems += asyncio.run(self._judge(line))
        try:
            if signals.comment:
                self._follow_comments(policy, line, store.feedback.new_comments(line.name, limit))
        except ApiError as error:
            problems.append(f"comments were not used as hints: {error}")
        except TooLargeError as error:
            problems.append(f"comments were not used as hints: out of memory on {error.tokens} tokens")
        for problem in problems:
            log.warning("%s: %s", line.name, problem)
        return problems

    async def _judge(self, line: AgentState) -> list[str]:
        async with aclosing(Judges(self._config, self._store, line.name)) as judges:
            return await judging.judge_new(self._config, self._store, line, judges)

    def _follow_comments(self, policy: Policy, line: AgentState, comments: dict[int, Feedback]) -> None:
        """A comment that came with no rating is one by its tone, or by changing a call."""
        unrated = {serial: each.comment or "" for serial, each in comments.items() if each.approval is None}
        tones = dict(zip(unrated, self._tones.approvals(policy, list(unrated.values())), strict=True))
        for serial, tone in tones.items():
            self._store.feedback.note(serial, tone, None)
        reader = TurnReader(self._config, self._store, line, policy)
        critical = {serial: each for serial, each in comments.items() if (tones.get(serial, each.approval) or 0) < 0.5}
        cases = {serial: case for serial, each in critical.items() if (case := self._case(reader, each))}
        with ExitStack() as stack:
            runner = cache(
                lambda: stack.enter_context(open_rollout_runner(self._config, self._store, line.name, _CONCURRENCY))
            )

            def ask(questions: list[Question]) -> Sequence[Step | None]:
                return ask_each(self._config, runner(), None, questions) if questions else []

            try:
                hints.retry(policy, list(cases.values()), ask)
            finally:
                for serial, case in cases.items():
                    tone = tones.get(serial, critical[serial].tone)
                    is_unclear = tone is None and critical[serial].approval is None
                    if case.amendment and (case.amendment.tool_calls or not is_unclear):
                        self._store.feedback.note(serial, 0 if is_unclear else tone, vars(case.amendment))

    def _case(self, reader: TurnReader, feedback: Feedback) -> hints.CommentedStep | None:
        if (interaction := self._store.interactions.get(feedback.interaction)) is None:
            return None
        try:
            reader.check(interaction)
        except UnlearnableError:
            return None
        steps = reader.revision_updater.interaction(interaction).targeted(feedback.target, feedback.part)
        fits = all(len(step.prompt_token_ids) <= reader.max_tokens for step in interaction.steps)
        return hints.open_case(feedback.comment or "", steps) if steps and fits else None

"""Chooses what a run trains on: the newest ratings, and a draw of earlier ones."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from random import Random

from pawl_core._config import LearnerConfig
from pawl_core._store.ratings import Ratings
from pawl_learner._recipe import allow_switches, replay_priority, thin_closing_text
from pawl_learner._samples import Sample, UnlearnableError
from pawl_learner._turns import TurnReader

# Replay draws from this many of the latest rated interactions.
REPLAY_WINDOW = 10_000
# KL and valid calls are measured on this many rated turns.
_WATCHED = 8


@dataclass(frozen=True)
class Selection:
    # The new feedback that was looked at, and the reasons for what cannot be learned from.
    seen: dict[str, int]
    reasons: dict[str, str]
    replayed: int
    samples: list[Sample]
    watched: list[Sample]

    @property
    def learnable(self) -> set[str]:
        return self.seen.keys() - self.reasons.keys()


def select(
    ratings: Ratings, reader: TurnReader, agent: str, revision: str, config: LearnerConfig, rng: Random
) -> Selection:
    seen = ratings.new(agent, config.max_new)
    samples: list[Sample] = []
    reasons = {}
    for interaction in seen:
        try:
            samples += reader.samples(interaction)
        except UnlearnableError as reason:
            reasons[interaction] = str(reason)
    if not samples:
        return Selection(seen, reasons, 0, [], [])

    pool = ratings.replayable(agent, revision, REPLAY_WINDOW)
    pool.sort(key=lambda each: replay_priority(each.approval, each.times_trained, rng), reverse=True)
    draws = _readable(reader, (each.interaction for each in pool))
    replayed = list(islice(draws, config.replay))
    samples += [sample for draw in replayed for sample in draw]
    samples = [thin_closing_text(sample, rng) for sample in allow_switches(samples)]
    rng.shuffle(samples)
    # Where it can, a run is measured on turns that it does not train on.
    unseen = [thin_closing_text(draw[0], rng) for draw in islice(draws, _WATCHED)]
    return Selection(seen, reasons, len(replayed), samples, (unseen + samples)[:_WATCHED])


def _readable(reader: TurnReader, interactions: Iterable[str]) -> Iterator[list[Sample]]:
    for interaction in interactions:
        with suppress(UnlearnableError):
            yield reader.samples(interaction)

"""Chooses what a run trains on: the newest ratings, and a draw of earlier ones."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random

from pawl_core._config import LearnerConfig
from pawl_core._errors import first_line
from pawl_core._store.ratings import Ratings
from pawl_learner._recipe import allow_switches, replay_order, thin_closing_text
from pawl_learner._samples import Sample, UnlearnableError
from pawl_learner._turns import TurnReader

log = logging.getLogger(__name__)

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

    @property
    def trained_on(self) -> set[str]:
        return {interaction for sample in self.samples for interaction in sample.interactions}


def select(
    ratings: Ratings, reader: TurnReader, agent: str, revision: str, config: LearnerConfig, rng: Random
) -> Selection:
    seen = ratings.new(agent, config.max_new)
    reasons: dict[str, str] = {}
    samples = [sample for turns in _read(reader, seen, reasons) for sample in turns]
    if not samples:
        return Selection(seen, reasons, 0, [], [])

    pool = ratings.replayable(agent, revision, REPLAY_WINDOW)
    draws = _read(reader, replay_order(pool, rng), reasons={})
    replayed = list(islice(draws, config.replay))
    samples += [sample for draw in replayed for sample in draw]
    rng.shuffle(samples)
    # Where it can, a run is measured on turns that it does not train on.
    unseen = [draw[0] for draw in islice(draws, _WATCHED)]
    prepared = [thin_closing_text(sample, rng) for sample in allow_switches(unseen + samples)]
    return Selection(seen, reasons, len(replayed), prepared[len(unseen) :], prepared[:_WATCHED])


def _read(reader: TurnReader, interactions: Iterable[str], reasons: dict[str, str]) -> Iterator[list[Sample]]:
    """Yields each interaction's samples, or notes in `reasons` why it has none."""
    for interaction in interactions:
        try:
            yield reader.samples(interaction)
        except UnlearnableError as reason:
            reasons[interaction] = str(reason)
        except Exception as error:  # Clients write the schemas. One odd record must not fail every run after it.
            log.exception("cannot read %s", interaction)
            reasons[interaction] = f"it could not be read: {first_line(error)}"

"""Chooses what a run trains on: the newest ratings, bar those held out or over a cap, and a draw of earlier ones."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from random import Random

from _pawl_control.release import run_weights
from _pawl_core.config import Config
from _pawl_learner.objectives.likelihood import Likelihood
from _pawl_learner.objectives.thumbs import Thumb, accuracy_from
from _pawl_learner.samples.builder import RatedTurn, TurnReader
from _pawl_learner.samples.replay import allow_switches, is_held_out, replay_order, thin_closing_text
from _pawl_learner.types import Completion, Example, Sample, UnlearnableError, WithheldError, only_picks
from _pawl_store import HELD_OUT, AgentState, Store

log = logging.getLogger(__name__)

# Replay draws from this many of the latest rated interactions.
REPLAY_WINDOW = 10_000
_MIN_REPLAY = 32
# So many ratings may be read to find one that can be replayed.
_DRAWS_PER_REPLAY = 16
# KL and valid calls are measured on this many rated turns.
_WATCHED = 8
# The agent's accuracy is estimated from this many of the latest ratings.
_RECENT = 128


@dataclass(frozen=True)
class Selection:
    # The new feedback that was looked at, and the reasons for what is not learned from.
    seen: dict[str, int]
    reasons: dict[str, str]
    # Those of the latter that a later run may yet replay.
    withheld: set[str]
    # What those reasons rest on.
    circumstances: str
    replayed: int
    examples: list[Example]
    watched: list[Example]
    # Among the interactions that are trained on.
    liked: list[str]
    model_labelled: int
    # As `Thumb` takes them.
    noise: float
    accuracy: float

    def samples(self) -> list[Sample]:
        """This is where feedback gets its loss."""
        return [
            Sample(
                each.completions,
                Likelihood() if each.corrected else Thumb(each.approval, self.noise, self.accuracy, each.is_replayed),
                each.weight,
            )
            for each in self.examples
        ]

    @property
    def watched_steps(self) -> list[Completion]:
        return [step for example in self.watched for step in example.completions]

    @property
    def learnable(self) -> set[str]:
        return self.seen.keys() - self.reasons.keys()

    @property
    def held_out(self) -> set[str]:
        return {interaction for interaction, reason in self.reasons.items() if reason == HELD_OUT}

    @property
    def trained_on(self) -> set[str]:
        return {interaction for example in self.examples for interaction in example.interactions}


def select(config: Config, store: Store, line: AgentState, reader: TurnReader, circumstances: str) -> Selection:
    settings, ratings = config.learner, store.training_queue
    # The same ratings, in the same order, make the same version.
    rng = Random(f"{line.name} {line.versions_made}")
    if line.rebuilding is None:
        seen = ratings.new(line.name, settings.max_new)
    else:
        seen = ratings.overdue(line.name, line.rebuilding, settings.max_new)
    faults: dict[str, UnlearnableError] = {}
    new = list(read_all(reader, seen, faults))
    if config.gated:
        new = _not_held_out(store, new, seen, config.gate.held_out, faults)

    pool = ratings.replayable(line.name, REPLAY_WINDOW) if new else []
    wanted = max(len(new), _MIN_REPLAY) if settings.replay is None else settings.replay
    drawn = read_all(reader, replay_order(pool, rng)[: _DRAWS_PER_REPLAY * (wanted + _WATCHED)], {})
    inherited = store.lineage.ancestors(line.name, line.head) if pool else set()
    is_learned = cache(lambda interaction: bool(store.lineage.taught_to(interaction) & inherited))
    useful = (each for each in drawn if _bears_repeating(each) or not is_learned(each.id))
    draws = (each for each in useful if _by_chance(_credence(each), rng))
    replayed = list(islice(draws, wanted))
    # Dropped rather than weighed down, since the optimiser scales a batch of light samples back up.
    weights = run_weights([each for rated in new + replayed for each in rated.opinions], reader.trust, config.raters)
    for rated in new:
        if not _by_chance(weights[rated.id] / rated.trust * _credence(rated), rng):
            cause = "disagrees with the others" if rated.trust < 0.5 else "or key has more than their share of this run"
            faults[rated.id] = WithheldError(f"its rater {cause}")
    new = [rated for rated in new if rated.id not in faults]
    replayed = [rated for rated in replayed if new and _by_chance(weights[rated.id] / rated.trust, rng)]

    examples = [example for rated in new for example in rated.examples]
    examples += [replace(example, is_replayed=is_learned(rated.id)) for rated in replayed for example in rated.examples]
    rng.shuffle(examples)
    # Where it can, a run is measured on turns that it does not train on.
    unseen = [rated.examples[0] for rated in islice(draws, _WATCHED if new else 0)]
    prepared = [thin_closing_text(example, rng) for example in allow_switches(unseen + examples)]
    reasons = {interaction: str(fault) for interaction, fault in faults.items()}
    withheld = {interaction for interaction, fault in faults.items() if isinstance(fault, WithheldError)}
    liked = [rated.id for rated in new + replayed if rated.is_liked]
    labelled = sum(rated.is_model_labelled for rated in new + replayed)
    trained, watched = prepared[len(unseen) :], prepared[:_WATCHED]
    noise = settings.rating_noise
    approvals = [each.approval for each in pool] + [rated.approval for rated in new]
    accuracy = accuracy_from(approvals[-_RECENT:], noise)
    return Selection(
        seen, reasons, withheld, circumstances, len(replayed), trained, watched, liked, labelled, noise, accuracy
    )


def read_all(
    reader: TurnReader, interactions: Iterable[str], faults: dict[str, UnlearnableError]
) -> Iterator[RatedTurn]:
    """Yields each interaction that has examples, or notes in `faults` why it has none."""
    for interaction in interactions:
        try:
            yield reader.read(interaction)
        except UnlearnableError as fault:
            faults[interaction] = fault
        except Exception as error:  # Clients write the schemas. One odd record must not fail every run after it.
            log.exception("cannot read %s", interaction)
            # Not its message, which may quote a user, and would outlive their erasure in the run's record.
            faults[interaction] = UnlearnableError(f"it could not be read ({type(error).__name__})")


def _not_held_out(
    store: Store, new: list[RatedTurn], serials: dict[str, int], share: float, faults: dict[str, UnlearnableError]
) -> list[RatedTurn]:
    """A conversation is wholly on one side, which its first rating settles."""
    sides: dict[str, bool] = {}
    for rated in sorted(new, key=lambda rated: serials[rated.id]):
        if (conversation := rated.opinions[0].conversation) not in sides:
            side = store.training_queue.side_of(conversation)
            sides[conversation] = is_held_out(serials[rated.id], share) if side is None else side
        if sides[conversation]:
            faults[rated.id] = UnlearnableError(HELD_OUT)
    return [rated for rated in new if rated.id not in faults]


def _bears_repeating(rated: RatedTurn) -> bool:
    """A bare thumbs-down on free text does not: pushed again and again, the model would give up its right parts too."""
    return any(each.approval > 0.5 or only_picks(each.completions) for each in rated.examples)


def _credence(rated: RatedTurn) -> float:
    """A rater who is more likely honest than not is believed in full, since agreement is measured with noise."""
    return min(2 * rated.trust, 1)


def _by_chance(chance: float, rng: Random) -> bool:
    return chance >= 1 or rng.random() < chance

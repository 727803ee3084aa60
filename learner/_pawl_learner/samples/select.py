"""Chooses what a run trains on: the new ratings, less those held out or over a cap, and a draw of earlier ones."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random
from statistics import fmean

from _pawl_control.release import run_weights
from _pawl_core.config import Config
from _pawl_learner.objectives.choose import choose_objective
from _pawl_learner.objectives.thinking import WithThoughts
from _pawl_learner.objectives.thumbs import Thumb, accuracy_from
from _pawl_learner.samples.blame import with_blame
from _pawl_learner.samples.builder import RatedTurn, TurnReader
from _pawl_learner.samples.credit import allow_switches, thin_closing_text
from _pawl_learner.samples.preferences import new_pairs, read_pairs, replayed_pairs
from _pawl_learner.samples.replay import is_held_out, replay_order
from _pawl_learner.samples.rule_change import latest_change, still_valid
from _pawl_learner.samples.tries import with_tries
from _pawl_learner.types import Completion, Example, RatingQuality, Sample, UnlearnableError, WithheldError, only_picks
from _pawl_store import HELD_OUT, AgentState, Replayable, Store

log = logging.getLogger(__name__)

# Replay draws from this many of the latest rated interactions.
REPLAY_WINDOW = 10_000
MIN_REPLAY = 32
# A thumbs-down on a pick only rules out one option. Finding the right one takes the thumbs of many alike requests.
MIN_REPLAY_OF_PICKS = 96
# Thumbs on picks take larger steps only beside this many replayed ratings. On a few alone, such steps harm the model.
_REPLAY_FOR_LARGER_STEPS = 16
# Up to this many ratings are read for each one that is replayed, since some cannot be.
_DRAWS_PER_REPLAY = 16
# KL and valid calls are measured on this many rated turns.
_MONITORED = 8
# The agent's accuracy is estimated from this many of the latest ratings.
_RECENT = 128
# Which decisions tend to be wrong is estimated from this many.
_BLAME_WINDOW = 256


@dataclass(frozen=True)
class Selection:
    """What one run trains on, and what became of each new rating. Interactions are named by their ids."""

    # The interactions with new feedback, each with the serial number of its latest.
    seen: dict[str, int] = field(default_factory=dict)
    # Why some of those are not trained on.
    reasons: dict[str, str] = field(default_factory=dict)
    # The ones in `reasons` that a later run may yet replay.
    withheld: set[str] = field(default_factory=set)
    # A hash of the settings behind `reasons`. Once it changes, those ratings are read again.
    circumstances: str = ""
    # The number of earlier ratings that are trained on again.
    replayed: int = 0
    # The number of ratings since the rule changed, if it lately has.
    since_rule_change: int | None = None
    examples: list[Example] = field(default_factory=list)
    # KL and valid calls are measured on these.
    monitored: list[Example] = field(default_factory=list)
    # The interactions that are trained on and got a thumbs-up. Practice can make tasks of them.
    liked: list[str] = field(default_factory=list)
    # The number of ratings that a model gave, and not a person.
    model_labelled: int = 0
    quality: RatingQuality = field(default_factory=RatingQuality)
    # A teacher's new unrated replies, each with why it is not trained on, if it is not. `unrated.py` adds them.
    unrated: dict[str, str | None] = field(default_factory=dict)
    unrated_replayed: int = 0
    unrated_backlog: int = 0
    # The interactions that episodes of the agent's own work have seen something of.
    practised: set[str] = field(default_factory=set)

    def samples(self) -> list[Sample]:
        return list(map(self._sample, self.examples))

    def _sample(self, example: Example) -> Sample:
        objective = choose_objective(example, self.quality)
        if example.thoughts:
            objective = WithThoughts(objective, len(example.completions))
        return Sample([*example.completions, *example.thoughts], objective, example.weight)

    @property
    def thumbs_share(self) -> float:
        """The share of the examples that have only a thumb, and no reply to imitate or prefer."""
        return fmean([isinstance(choose_objective(each, self.quality), Thumb) for each in self.examples] or [0])

    @property
    def monitored_steps(self) -> list[Completion]:
        return [step for example in self.monitored for step in (*example.completions, *example.thoughts)]

    @property
    def learnable(self) -> set[str]:
        return self.seen.keys() - self.reasons.keys()

    @property
    def held_out(self) -> set[str]:
        return {interaction for interaction, reason in self.reasons.items() if reason == HELD_OUT}

    @property
    def trained_on(self) -> set[str]:
        return self.practised | {interaction for example in self.examples for interaction in example.interactions}


def select(config: Config, store: Store, state: AgentState, reader: TurnReader, circumstances: str) -> Selection:
    settings, queue = config.learner, store.training_queue
    # Seeded, so that the same ratings in the same order make the same version.
    rng = Random(f"{state.name} {state.versions_made}")

    # 1. Read the new ratings, and hold some out for the gate.
    seen = new_ratings(config, store, state)
    faults: dict[str, UnlearnableError] = {}
    new = list(read_all(reader, seen, faults))
    if config.gated:
        new = _not_held_out(store, new, seen, config.gate.held_out, faults)
    pairs = new_pairs(config, store, reader, seen, faults, rng)

    # 2. Draw earlier ratings to replay.
    pool = queue.replayable(state.name, REPLAY_WINDOW) if new or pairs else []
    change = latest_change(store, state.name, reader.trust, config.raters) if new or pairs else None
    pool = still_valid(store, pool, change) if change else pool
    mostly_picks = 2 * sum(map(_is_thumb_on_picks, new)) > len(new)
    at_least = MIN_REPLAY_OF_PICKS if mostly_picks else MIN_REPLAY
    wanted = max(len(new), at_least) if settings.replay is None else settings.replay
    draws = _replay_draws(reader, pool, wanted + _MONITORED, rng)
    replayed = list(islice(draws, wanted))

    # 3. Keep any one rater from outweighing the rest.
    new, replayed = _within_caps(config, reader, new, replayed, faults, rng)
    replayed = replayed if new or pairs else []
    earlier_pairs = replayed_pairs(config, store, state.name, reader, seen, wanted, rng) if new or pairs else []

    # 4. Make the examples. Where it can, a run is measured on turns that it does not train on.
    examples = [example for rated in new + replayed for example in rated.examples]
    rng.shuffle(examples)
    unseen = [rated.examples[0] for rated in islice(draws, _MONITORED if new else 0)]
    prepared = [thin_closing_text(example, rng) for example in allow_switches(unseen + examples)]

    # 5. Share each thumb out among its reply's decisions, in the light of the other recent thumbs.
    trained = prepared[len(unseen) :]
    if not all(example.corrected for example in trained):
        chosen = {rated.id for rated in new + replayed}
        others = (each.interaction for each in pool[-_BLAME_WINDOW:] if each.interaction not in chosen)
        recent, _ = _within_caps(config, reader, list(map(_as_evidence, read_all(reader, others, {}))), [], {}, rng)
        evidence = [rated.examples[0] for rated in recent]
        trained = with_tries(with_blame(trained, evidence, settings.rating_noise), evidence)

    approvals = [each.approval for each in pool] + [rated.approval for rated in new]
    accuracy = accuracy_from(approvals[-_RECENT:], settings.rating_noise)
    rule_is_new = bool(change and change.is_new)
    # While a rule is new, the trainer raises the rate itself.
    larger_steps = mostly_picks and len(replayed) >= _REPLAY_FOR_LARGER_STEPS and not rule_is_new
    return Selection(
        seen=seen,
        reasons={interaction: str(fault) for interaction, fault in faults.items()},
        withheld={interaction for interaction, fault in faults.items() if isinstance(fault, WithheldError)},
        circumstances=circumstances,
        replayed=len(replayed) + len(earlier_pairs),
        since_rule_change=len(change.since) if change else None,
        examples=trained + pairs + earlier_pairs,
        monitored=(prepared + pairs)[:_MONITORED],
        liked=[rated.id for rated in new + replayed if rated.is_liked],
        model_labelled=sum(rated.is_model_labelled for rated in new + replayed),
        quality=RatingQuality(settings.rating_noise, accuracy, rule_is_new, larger_steps),
    )


def new_ratings(config: Config, store: Store, state: AgentState) -> dict[str, int]:
    """The interactions that the next run reads as new, each with the serial number of its latest feedback."""
    if state.rebuilding is None:
        return store.training_queue.new(state.name, config.learner.max_new)
    return store.training_queue.overdue(state.name, state.rebuilding, config.learner.max_new)


def read_all(
    reader: TurnReader, interactions: Iterable[str], faults: dict[str, UnlearnableError], *, unrated: bool = False
) -> Iterator[RatedTurn]:
    """Yields each interaction that has examples, or notes in `faults` why it has none."""
    for interaction in interactions:
        try:
            yield reader.read_unrated(interaction) if unrated else reader.read(interaction)
        except UnlearnableError as fault:
            faults[interaction] = fault
        except Exception as error:  # Clients write the schemas. One odd record must not fail every run after it.
            log.exception("cannot read %s", interaction)
            # Not its message, which may quote a user, and would outlive their erasure in the run's record.
            faults[interaction] = UnlearnableError(f"it could not be read ({type(error).__name__})")


def learnable_among(
    store: Store, reader: TurnReader, interactions: list[str], faults: dict[str, UnlearnableError]
) -> set[str]:
    """Those with a rating or a preference that can be learned from. `faults` gets the reasons of the others."""
    rated = {each.id for each in read_all(reader, interactions, faults)}
    return rated | {each.preference.interaction for each in read_pairs(store, reader, interactions, faults)}


def _is_thumb_on_picks(rated: RatedTurn) -> bool:
    own = rated.examples[0]
    return own.has_choices and not own.corrected and only_picks(own.completions)


def _as_evidence(rated: RatedTurn) -> RatedTurn:
    """Only the decisions of its own turn, since hundreds of prompts and their images would fill the memory."""
    own = rated.examples[0]
    replies = [replace(each, prompt=[]) for each in own.completions]
    evidence = Example(own.interactions, replies, own.approval, corrected=own.corrected, replaced=own.replaced)
    return replace(rated, examples=[evidence])


def _not_held_out(
    store: Store, new: list[RatedTurn], serials: dict[str, int], share: float, faults: dict[str, UnlearnableError]
) -> list[RatedTurn]:
    """A conversation is wholly trained on or wholly held out. Its first rating decides which."""
    sides: dict[str, bool] = {}
    for rated in sorted(new, key=lambda rated: serials[rated.id]):
        if (conversation := rated.ratings[0].conversation) not in sides:
            side = store.training_queue.is_held_out(conversation)
            sides[conversation] = is_held_out(serials[rated.id], share) if side is None else side
        if sides[conversation]:
            faults[rated.id] = UnlearnableError(HELD_OUT)
    return [rated for rated in new if rated.id not in faults]


def _replay_draws(reader: TurnReader, pool: list[Replayable], count: int, rng: Random) -> Iterator[RatedTurn]:
    """Earlier ratings in random order, read only as they are taken. It aims to have `count` of them."""
    drawn = read_all(reader, replay_order(pool, rng)[: _DRAWS_PER_REPLAY * count], {})
    return (each for each in drawn if _by_chance(_credence(each), rng))


def _within_caps(
    config: Config,
    reader: TurnReader,
    new: list[RatedTurn],
    replayed: list[RatedTurn],
    faults: dict[str, UnlearnableError],
    rng: Random,
) -> tuple[list[RatedTurn], list[RatedTurn]]:
    """Drops ratings at random by their weight. A lower loss weight would not do, since Adam scales a batch back up."""
    weights = run_weights([each for rated in new + replayed for each in rated.ratings], reader.trust, config.raters)
    for rated in new:
        if not _by_chance(weights[rated.id] / rated.trust * _credence(rated), rng):
            cause = "disagrees with the others" if rated.trust < 0.5 else "or key has more than their share of this run"
            faults[rated.id] = WithheldError(f"its rater {cause}")
    new = [rated for rated in new if rated.id not in faults]
    return new, [rated for rated in replayed if _by_chance(weights[rated.id] / rated.trust, rng)]


def _credence(rated: RatedTurn) -> float:
    """A rater who is more likely honest than not is believed in full, since agreement is measured with noise."""
    return min(2 * rated.trust, 1)


def _by_chance(chance: float, rng: Random) -> bool:
    return chance >= 1 or rng.random() < chance

"""Decides what may leave the store, and what its raters made of each step."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from _pawl_core import Feedback, Interaction, PawlError, Step, conversation_steps
from _pawl_core.chat import Correction, correction_of
from _pawl_store import Rating, Store, why_opted_out

_MAX_TURN_LENGTH = 16
_LEAST_TRUST = 1e-6


class LeftOutError(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class Label:
    approval: float
    model_labelled: bool
    amendment: Correction | None = None


@dataclass(frozen=True)
class Labelled:
    interaction: Interaction
    # By a step's number, and under None for the steps that have none of their own.
    verdicts: dict[int | None, Label]
    comments: list[str]


class Labels:
    def __init__(self, store: Store, agent: str) -> None:
        self._store = store
        self._trust = store.raters.trust(agent)

    def of(self, interaction_id: str) -> Labelled:
        store, trust = self._store, self._trust
        if (interaction := store.interactions.get(interaction_id)) is None:
            raise LeftOutError("it has been erased")
        self._check(interaction)
        opinions, feedback = store.ratings.of(interaction_id), store.feedback.by_serial(interaction_id)
        admitted = [each for each in trust.admitted(opinions) if each.serial in feedback]
        blocked = {n for n, each in feedback.items() if trust.standing(each.key, each.user) == "blocked"}
        is_covered = store.exports.is_quarantined(interaction_id)
        if any(each.taught_to for each in opinions) or (is_covered and not admitted):
            raise LeftOutError("it is quarantined")
        if blocked and not admitted:
            raise LeftOutError("its rater is blocked")

        by_step: defaultdict[int | None, list[Rating]] = defaultdict(list)
        for each in admitted:
            for number in interaction.targeted(each.target, each.part) if each.part else [None]:
                by_step[number].append(each)
        verdicts = {number: self._verdict(interaction, own, feedback) for number, own in by_step.items()}
        # A comment by itself is no opinion until the learner has read its tone.
        heard = {each.serial for each in admitted}
        heard |= set() if is_covered else feedback.keys() - blocked - {each.serial for each in opinions}
        return Labelled(
            interaction, verdicts, [each.comment for n, each in feedback.items() if n in heard and each.comment]
        )

    def rated_steps(self, judged: Labelled) -> list[tuple[Interaction, Step, Label]]:
        """Where a step was amended, later ones followed from the wrong one, and earlier ones are not in question."""
        interaction, steps = judged.interaction, []
        for number, verdict in judged.verdicts.items():
            if verdict.amendment or number is not None:
                own = verdict.amendment.step if verdict.amendment else number or 0
                steps.append((interaction, interaction.steps[own], verdict))
            else:
                rest = [step for at, step in enumerate(interaction.steps) if at not in judged.verdicts]
                turn = [*self._earlier_in_turn(interaction), replace(interaction, steps=rest)]
                steps += [(each, step, verdict) for each in turn for step in conversation_steps(each.steps)]
        return steps

    def _earlier_in_turn(self, current: Interaction) -> list[Interaction]:
        """A turn spans several interactions where the client runs the tools."""
        earlier: list[Interaction] = []
        with suppress(LeftOutError):
            while current.parent and current.messages and current.messages[0]["role"] == "tool":
                if len(earlier) == _MAX_TURN_LENGTH or (parent := self.of(current.parent)).verdicts:
                    break
                earlier.insert(0, current := parent.interaction)
        return earlier

    def _check(self, interaction: Interaction) -> None:
        if interaction.opted_out or not interaction.stored:
            raise LeftOutError(why_opted_out(stored=interaction.stored, background=interaction.background))
        if self._trust.standing(interaction.key, interaction.user) == "blocked":
            raise LeftOutError("its user is blocked")
        if interaction.status != "completed" or interaction.outage:
            raise LeftOutError("it was not finished, or a server was down")
        if not all(isinstance(message["content"], str) for step in interaction.steps for message in step.messages):
            raise LeftOutError("its prompt holds an image or other media")

    def _verdict(self, interaction: Interaction, opinions: list[Rating], feedback: dict[int, Feedback]) -> Label:
        """As the learner weighs them."""
        trust, signals = self._trust, self._trust.signals
        approvals = [each.approval for each in opinions]
        weights = [max(trust.weight(each), _LEAST_TRUST) * trust.strength(each) for each in opinions]
        approval = min(approvals) if all(each.source == "judge" for each in opinions) else fmean(approvals, weights)
        amending = [
            (trust.weight(each), bool(own.correction), each.serial)
            for each in opinions
            if (signals.correction if (own := feedback[each.serial]).correction else signals.comment and own.retry)
            and (approval <= 0.5 or each.approval > 0.5)
        ]
        if amending:
            best = feedback[max(amending)[-1]]
            with suppress(PawlError):  # A correction that cannot be used leaves its thumb.
                return Label(approval, best.is_model_labelled or not best.correction, correction_of(interaction, best))
        return Label(approval, all(feedback[each.serial].is_model_labelled for each in opinions))

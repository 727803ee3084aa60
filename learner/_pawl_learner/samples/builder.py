"""Turns a rated interaction into examples: for its own turn, for single steps, and lighter ones for earlier turns."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from _pawl_core import Feedback, Interaction, PawlError, Step, conversation_steps, image_url_of
from _pawl_core.chat import Correction, corrected_step, correction_of
from _pawl_core.config import Config
from _pawl_core.privacy import PrivacyFilter, words_in
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.credit import CONVERSATION_TURNS, EARLIER_TURN_SHARES, start_of_loop
from _pawl_learner.samples.own_thoughts import OwnThoughts
from _pawl_learner.samples.provenance import Provenance
from _pawl_learner.samples.soft_targets import with_soft_targets
from _pawl_learner.samples.steps import StepConverter, size_of
from _pawl_learner.samples.thoughts import Owner, ThoughtBook
from _pawl_learner.samples.token_roles import Privacy, read_step
from _pawl_learner.samples.tokenize import reply_tokens, syntax_of
from _pawl_learner.samples.turns import turns_of
from _pawl_learner.samples.unfinished_calls import going_on
from _pawl_learner.types import Completion, Example, UnlearnableError, WithheldError
from _pawl_store import IMAGE_PREFIX, AgentState, Rating, Store, why_frozen, why_opted_out

_LEAST_TRUST = 1e-6


@dataclass(frozen=True)
class RatedTurn:
    """A rated interaction, with the examples that it gives."""

    id: str
    # The ratings that count: none from a rater who is blocked, for instance.
    ratings: list[Rating]
    # From 0 to 1: the trust in its most trusted rater.
    trust: float
    # How well the logged reply was liked, even where its example is a correction.
    approval: float
    examples: list[Example]

    @property
    def is_liked(self) -> bool:
        """Whether the whole turn got an explicit thumbs-up, and no correction."""
        is_posted = all(each.is_posted and not each.part for each in self.ratings)
        return is_posted and self.approval > 0.5 and not self.examples[0].corrected

    @property
    def is_model_labelled(self) -> bool:
        return all(each.source == "judge" or each.signal == "next_message" for each in self.ratings)


class TurnReader:
    """Reads one agent's interactions from the store, under its present prompt, tools and base model."""

    def __init__(self, config: Config, store: Store, state: AgentState, policy: Policy) -> None:
        self._store = store
        self._vocabulary = policy.vocabulary
        self._privacy = PrivacyFilter.of(config.privacy)
        self.revision_updater = store.registry.revision_updater(state)
        self.trust = store.raters.trust(state.name)
        self.provenance = Provenance(store, state.name, self.trust, config.privacy)
        self.steps = StepConverter(config, state.name, policy, self.revision_updater)
        self.thoughts = ThoughtBook(store, config.engine.model, state.revision)
        self._thinker = OwnThoughts(self.thoughts, policy.vocabulary)
        self._was_learned = partial(store.lineage.has_learned, state.name, state.head)

    def read(self, interaction_id: str) -> RatedTurn:
        """Raises UnlearnableError, with the reason, if it gives no example."""
        ratings = self._admitted_ratings(interaction_id)
        if (interaction := self._store.interactions.get(interaction_id)) is None:
            raise UnlearnableError("it has been erased")
        self.check(interaction)
        # The ratings of each step. Those of the whole turn are under None.
        by_step: defaultdict[int | None, list[Rating]] = defaultdict(list)
        for each in sorted(ratings, key=lambda each: bool(each.part)):
            for number in interaction.steps_targeted(each.target, each.part) if each.part else [None]:
                by_step[number].append(each)

        examples, faults = [], [UnlearnableError("it has no step or call by the name that its feedback gives")]
        for number, own in by_step.items():
            try:
                examples += self._examples(interaction, own, number, by_step.keys())
            except UnlearnableError as fault:
                faults.insert(-1, fault)
        if not examples:
            raise faults[0]
        trust = max(map(self._trust_in, ratings))
        return RatedTurn(interaction_id, ratings, trust, self._approval(by_step.get(None, ratings)), examples)

    def read_unrated(self, interaction_id: str) -> RatedTurn:
        """Like `read`, for a teacher's reply. It counts as liked by whoever asked for it, so that the caps apply."""
        if (reply := self._store.interactions.get(interaction_id)) is None:
            raise UnlearnableError("it has been erased")
        self.check(reply)
        if self._store.teacher_replies.is_doubted(reply.id):
            raise UnlearnableError("a part of its conversation was disliked, or has a comment that is not clear")
        if reply.faulty:
            raise UnlearnableError("the reply was cut off or empty, or one of its calls failed")
        quarantine = self._store.teacher_replies.quarantine_of(reply.id)
        like = Rating(
            *(reply.id, reply.created, reply.key, reply.user, 1, reply.conversation, reply.version, reply.revision),
            pinned=reply.pinned,
            outage=reply.outage,
            quarantine=quarantine,
            taught_to=None,
        )
        if reason := self.trust.why_excluded(like):
            raise UnlearnableError(reason)
        return RatedTurn(reply.id, [like], self._trust_in(like), 1, [self._example([reply], 1, 1, reply.id)])

    def completions(self, turn: list[Interaction], serial: int) -> list[Completion]:
        """The turn's sound steps, whatever its ratings. Any thoughts that it needs are stored with that feedback."""
        return self._example(turn, 1, 1, serial).completions

    def check(self, interaction: Interaction) -> None:
        if interaction.status != "completed":
            raise UnlearnableError(f"the reply was not finished ({interaction.status})")
        if interaction.opted_out:
            raise UnlearnableError(why_opted_out(stored=interaction.stored, background=interaction.background))
        if name := self._store.frozen_sets.holding(interaction.id):
            raise UnlearnableError(why_frozen(name))
        if interaction.outage:
            raise UnlearnableError("a tool's server was down")
        contents = (message["content"] for step in interaction.steps for message in step.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        for url in (image_url_of(part) for part in parts if part["type"] != "text"):
            if url is None:
                raise UnlearnableError("its prompt holds sound, video or a file, which cannot be trained on")
            # The learner sends logged prompts to the engine, and vLLM would fetch a link from any host.
            if not url.startswith(("data:", IMAGE_PREFIX)):
                raise UnlearnableError("its images cannot be read: the log has only a link to one")

    def _admitted_ratings(self, interaction_id: str) -> list[Rating]:
        if not (ratings := self._store.ratings.of(interaction_id)):
            raise UnlearnableError("its feedback has no rating or score, and its comment showed neither")
        # `taught_to` names a rolled-back version that learned from it.
        if version := ratings[0].taught_to:
            raise WithheldError(f"it is quarantined, since it was taught to {version}, which was rolled back")
        if not (admitted := self.trust.counted(ratings)):
            raise WithheldError(self.trust.why_excluded(ratings[0]))
        return admitted

    def _trust_in(self, rating: Rating) -> float:
        return max(self.trust.weight(rating), _LEAST_TRUST)

    def _approval(self, ratings: Sequence[Rating]) -> float:
        """The mean of the ratings, weighted by trust. Where only judges rated, it is the lowest."""
        if all(each.source == "judge" for each in ratings):
            return min(each.approval for each in ratings)
        weights = [self._trust_in(each) * self.trust.strength(each) for each in ratings]
        return fmean([each.approval for each in ratings], weights)

    def _examples(
        self, interaction: Interaction, ratings: list[Rating], step: int | None, rated: Collection[int | None]
    ) -> list[Example]:
        """The examples for one step. With no `step`, those for the turn, less the `rated` steps, which get theirs."""
        approval, weight = self._approval(ratings), max(map(self.trust.strength, ratings))
        serial = min(each.serial for each in ratings)
        feedback = self._store.feedback.by_serial(interaction.id)
        if correction := self._best_correction(interaction, ratings, feedback, approval):
            return [self._corrected_example(interaction, approval, *correction)]
        critics = [each.serial for each in ratings if max(approval, each.approval) < 0.5 and self.trust.signals.comment]
        comment = "\n".join(feedback[each].comment or "" for each in critics if each in feedback).strip()
        if step is not None:
            alone = replace(interaction, steps=[interaction.steps[step]])
            return [self._example([alone], approval, weight, serial, comment)]
        rest = [each for number, each in enumerate(interaction.steps) if number not in rated]
        # A reply with no step passed on a tool's question, so its rating is for the call earlier in its turn.
        if interaction.steps and not conversation_steps(rest):
            return []
        whole = any(each.target == "conversation" for each in ratings)
        turns = turns_of(self._store, replace(interaction, steps=rest), past_rated=whole)
        examples = [self._example(next(turns), approval, weight, serial, comment)]
        with suppress(UnlearnableError):
            for share, turn in zip([1] * CONVERSATION_TURNS if whole else EARLIER_TURN_SHARES, turns, strict=False):
                if approval > 0.5 and _is_teachers(turn) and self._store.teacher_replies.is_doubted(interaction.id):
                    break
                examples.append(self._example(turn, approval, share * weight, serial))
        return examples

    def _best_correction(
        self, interaction: Interaction, ratings: list[Rating], feedback: dict[int, Feedback], approval: float
    ) -> tuple[Correction, Rating, float] | None:
        """The most trusted rater's correction, with its rating and its weight.

        A correction is ignored if its rater dislikes a reply that the others like.
        """
        signals, found = self.trust.signals, []
        for each in ratings:
            if (own := feedback.get(each.serial)) and (approval <= 0.5 or each.approval > 0.5):
                is_correction = bool(own.correction)
                if weight := signals.correction if is_correction else signals.comment * bool(own.retry):
                    found.append((self._trust_in(each), is_correction, each.serial, weight * self.trust.strength(each)))
        if not found:
            return None
        *_, serial, weight = max(found)
        try:
            rating = next(each for each in ratings if each.serial == serial)
            return correction_of(self.revision_updater.interaction(interaction), feedback[serial]), rating, weight
        except PawlError as fault:
            raise UnlearnableError(str(fault)) from None

    def _corrected_example(
        self, interaction: Interaction, approval: float, correction: Correction, rating: Rating, weight: float
    ) -> Example:
        """An example of the corrected step alone. Later steps followed from the wrong one, and earlier ones stand."""
        original = self.steps.for_this_model(interaction, interaction.steps[correction.step], is_corrected=True)
        try:
            corrected = corrected_step(original, correction, self._vocabulary.format)
        except PawlError as fault:
            raise UnlearnableError(str(fault)) from None
        corrected = replace(corrected, origin="imported", logprobs=[])
        corrected.token_ids = reply_tokens(corrected, self._vocabulary, syntax_of(original, self._vocabulary))
        corrected = self.steps.without_long_prose(corrected)
        self.steps.check_size([corrected])
        decode, said = self._vocabulary.tokenizer.decode, words_in(corrected.content)
        context = self._vocabulary.decode(original.prompt_token_ids + original.token_ids)
        written = decode(corrected.token_ids, skip_special_tokens=True)
        unshared = self.provenance.unshared(rating, original, context, written)
        if unshared and not corrected.tool_calls and sum(map(unshared.is_private, said)) > len(said) / 2:
            whose = "that one user's" if rating.user else "a name or an address from an unnamed rater"
            raise WithheldError(f"most words of its correction are {whose}, who is not a trusted rater")
        privacy, logged = unshared or self._privacy, original if original.origin == "sampled" else None
        try:
            completion = self._thinker.read_unsampled(corrected, privacy)
        except UnlearnableError as fault:
            raise UnlearnableError(f"its correction cannot be used: {fault}") from None
        example = Example((interaction.id,), [completion], 1, weight, corrected=True)
        if logged:
            with suppress(UnlearnableError):
                reply = replace(read_step(logged, self._vocabulary, self._privacy), prompt=[])
                example = replace(example, replaced=Example((interaction.id,), [reply], approval))
        if not self._thinker.thinks(corrected):
            return example
        thinking, thoughts = self._thinker.after_own_thought(corrected, completion, logged, rating.serial, privacy)
        self.steps.check_size([thinking])
        completion = read_step(thinking, self._vocabulary, privacy)
        return replace(example, completions=[completion], thoughts=thoughts, thinking_step=corrected)

    def _example(
        self, turn: list[Interaction], approval: float, weight: float, owner: Owner, comment: str = ""
    ) -> Example:
        """Any thoughts that the turn needs are stored with `owner`. `comment` is what its critics said."""
        for interaction in turn:
            self.check(interaction)
            calls = (call["function"] for step in interaction.steps for call in step.tool_calls)
            if misfit := self.revision_updater.why_invalid(interaction.revision, calls):
                raise UnlearnableError(misfit)
        from_teacher = _is_teachers(turn)
        if from_teacher and approval <= 0.5 and not any(self._was_learned(each.id) for each in turn):
            raise UnlearnableError("a teacher's reply is not learned if it was disliked")
        if not any(each.steps for each in turn):
            raise UnlearnableError("it only passed on a tool's question")
        steps = self._steps_of(turn)
        privacies = [self.provenance.in_teachers_reply(step) if from_teacher else self._privacy for step in steps]
        steps, thoughts = self._thinker.for_steps(steps, owner, privacies)
        if thoughts:
            self.steps.check_size(steps)
        # A like is for the reply as it stands, and not for what the teacher might have said.
        completions = self._read_steps(steps, privacies, comment, liked=approval > 0.5, soft=isinstance(owner, str))
        first = conversation_steps(steps)[0]
        return Example(
            tuple(interaction.id for interaction in turn),
            completions,
            approval,
            weight,
            from_teacher=from_teacher,
            thoughts=thoughts if approval > 0.5 else (),
            thinking_step=first if self._thinker.thinks(first) else None,
        )

    def _read_steps(
        self, steps: list[Step], privacies: Sequence[Privacy], comment: str, *, liked: bool, soft: bool
    ) -> list[Completion]:
        """A broken step explains a thumbs-down. After a thumbs-up, the sound steps are still worth learning."""
        sound, broken = [], []
        for step, privacy in zip(steps, privacies, strict=True):
            try:
                reply = read_step(step, self._vocabulary, privacy, comment)
                sound.append((step, with_soft_targets(reply, step, self._vocabulary) if soft else reply))
            except UnlearnableError as fault:
                broken.append((step, fault))
        if not broken:
            return [reply for _, reply in sound]
        first_broken, why = broken[0]
        repair = going_on(first_broken, self._vocabulary) if not liked and first_broken.origin == "sampled" else []
        completions = [reply for _, reply in sound] if liked else start_of_loop(sound) + repair
        if not (repair or (completions and conversation_steps([step for step, _ in sound]))):
            raise why
        return completions

    def _steps_of(self, turn: list[Interaction]) -> list[Step]:
        convert = self.steps
        steps = [convert.without_long_prose(convert.for_this_model(each, step)) for each in turn for step in each.steps]
        if size_of(steps) > convert.max_tokens:
            # A summary shares the turn's rating only where there is room for its long prompt.
            steps = conversation_steps(steps)
        convert.check_size(steps)
        return steps


def _is_teachers(turn: list[Interaction]) -> bool:
    return any(step.origin == "teacher" for each in turn for step in each.steps)

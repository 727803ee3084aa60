"""An amendment in tokens: the reply to prefer, and the one to prefer it to."""

from dataclasses import replace
from os.path import commonprefix

from pawl_core import _amendments as amendments
from pawl_core._amendments import Amendment, does_the_same
from pawl_core._errors import PawlError
from pawl_core._private import PrivacyFilter
from pawl_core._records import Feedback, Interaction, Step
from pawl_learner._importing import imported
from pawl_learner._reading import Vocabulary, read_step
from pawl_learner._samples import Pair, Reply, UnlearnableError


def amendment_of(interaction: Interaction, feedback: Feedback) -> Amendment:
    try:
        return amendments.amendment_of(interaction, feedback)
    except PawlError as fault:
        raise UnlearnableError(str(fault)) from None


def preferred(
    original: Step, amendment: Amendment, vocabulary: Vocabulary, privacy: PrivacyFilter
) -> tuple[Reply, Pair | None]:
    """`original` has this model's tokens, and need not be sound. No pair: the amendment changes nothing."""
    amended = imported(amendment.applied_to(original), original.base_model, vocabulary)
    try:
        chosen = read_step(replace(amended, prompt_token_ids=original.prompt_token_ids), vocabulary, privacy)
    except UnlearnableError as fault:
        raise UnlearnableError(f"its correction cannot be used: {fault}") from None
    shared = len(commonprefix([chosen.tokens, original.token_ids]))
    if does_the_same(original, amended) or shared == len(original.token_ids):
        return chosen, None
    try:
        as_read = read_step(original, vocabulary, privacy)
    except UnlearnableError:
        as_read = None
    text = vocabulary.backend.decode(original.token_ids)
    if not as_read and any(privacy.spans(text)):
        return chosen, None
    private = frozenset(at - shared for at in (as_read.private if as_read else ()))
    rejected = Reply(chosen.prompt + chosen.tokens[:shared], original.token_ids[shared:], private=private)
    return chosen, Pair(rejected, shared, as_read)

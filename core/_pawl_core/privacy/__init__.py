"""Finds secrets and personal details in text."""

from _pawl_core.privacy.personal_details import (
    COMMON_WORDS,
    mask_words,
    personal_words,
    possible_names,
    word_matches,
    words_in,
)
from _pawl_core.privacy.redaction import MASK, PrivacyFilter

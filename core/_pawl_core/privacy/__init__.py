"""Finds secrets and personal details in text."""

from _pawl_core.privacy.personal_details import COMMON_WORDS, hidden, personal_words, possible_names, words_in, words_of
from _pawl_core.privacy.redaction import MASK, PrivacyFilter

"""Finds secrets and personal details, to keep them from the loss, lessons and judges. Patterns cannot find names."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from _pawl_core.config.learning import PrivacyConfig
from _pawl_core.words import UNSPACED

MASK = "[private]"

# The built-in patterns see full-width characters as ASCII, and every dash and space as the plain one. U+30FC is a
# Japanese letter that people type for a dash. Unlike NFKC, this keeps each character's place.
_AS_ASCII = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212, 0x30FC], ord("-")),
    **dict.fromkeys([0xA0, 0x2007, 0x2009, 0x202F, 0x3000], ord(" ")),
}
# Each end of an email address keeps to one kind of script, so that the sentence around it is not taken too.
_LOCAL_PART = rf"(?:(?:[^\W{UNSPACED}]|[.+-]){{1,64}}|[{UNSPACED}]{{1,64}})"
_LAST_LABEL = rf"(?:(?:[^\W{UNSPACED}]|-){{1,63}}|[{UNSPACED}]{{1,63}})"
# This matches nine digits or more, as in phone, card and account numbers. Dates are blanked out first.
_LONG_NUMBER = r"[+(]{0,2}\d(?:[ ().-]{0,2}\d){8,}"
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])"
_ONE_DATE = "|".join(f"{_YEAR}{mark}{_MONTH}{mark}{_DAY}|{_DAY}{mark}{_DAY}{mark}{_YEAR}" for mark in (r"\.", "-"))
_DATE = re.compile(rf"(?<![\d+.-])(?:{_ONE_DATE})(?:-(?:{_ONE_DATE}))?(?![.-]?\d)")
_VALUE = r"""["']?(?P<only>[^\s"']+)"""
_WORD_ENDS = r"[.,;!?]?(?:\s|\Z)"
# A password may be a plain word, so after "password is" only these words are taken to be harmless.
_SAID_OF_A_PASSWORD = (
    "a|an|the|not|no|now|too|still|very|only|also|just|about|at|in|on|for|of|to|your|being|currently|case-sensitive|case"
    "|wrong|(?:in)?correct|(?:in)?valid|weak|strong|safe|secure|(?:re)?set|sent|ready|empty|different|forgotten|lost"
    "|missing|required|needed|expired|expiring|(?:un)?(?:b?locked|changed)|updated|saved|stored|accepted|rejected"
    "|disabled|encrypted|hashed|compromised|used|working"
)

# Repeats are bounded, so that a search takes time in proportion to the text.
# With `(?a)`, a word's edge goes by ASCII alone, since Chinese, for one, puts no space before a key.
_BUILT_IN = [
    # Email addresses.
    rf"(?=[\w.+-]{{1,64}}@){_LOCAL_PART}@(?:[\w-]{{1,63}}\.){{1,8}}{_LAST_LABEL}",
    _LONG_NUMBER,
    # A phone number with a slash after its area code.
    r"(?<![\d.,])(?:\+|\(?0)[\d ()-]{2,12}/ ?\d(?:[ -]?\d){4,}",
    # IBANs and IPv4 addresses.
    r"(?a)\b[A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b",
    r"(?a)\b\d{1,3}(?:\.\d{1,3}){3}\b",
    # Keys with a well-known prefix, JSON web tokens and private keys.
    r"(?a)\b(?:[srp]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|whsec_|AKIA|ASIA|AIza)[\w-]{12,}",
    r"(?a)\beyJ[\w-]{8,}(?:\.[\w-]+){0,2}",
    r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)",
    # Long unbroken runs of letters and digits.
    r"(?<![A-Za-z0-9])(?=[A-Za-z]{0,64}\d)(?=\d{0,64}[A-Za-z])[A-Za-z0-9]{24,}",
    # A value that is labelled as a secret. Where a pattern has the group `only`, just that is masked.
    rf"""(?i)(?:pass(?:word|code|phrase)|(?a:\b)pin|secret|api[ _-]?key|token)["']? ?[:=] ?{_VALUE}""",
    rf"(?i:pass(?:word|code|phrase) is) (?!(?:{_SAID_OF_A_PASSWORD}){_WORD_ENDS}){_VALUE}",
    # After "pin is", "token is" and the like, a plain word is taken to be harmless.
    rf"(?i:(?:(?a:\b)pin|secret|api[ _-]?key|token) is) (?![A-Za-z][a-z]{{0,14}}{_WORD_ENDS}){_VALUE}",
    r"(?ai)\bbearer (?P<only>[\w.~+/=-]{8,})",
    r"://[^\s/:@]{1,64}:(?P<only>[^\s/@]{1,256})@",
]


class PrivacyFilter:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    @classmethod
    def of(cls, config: PrivacyConfig) -> "PrivacyFilter":
        return cls([*(_BUILT_IN if config.filter else ()), *config.patterns])

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        plain = text if text.isascii() else text.translate(_AS_ASCII)
        for pattern in self._patterns:
            seen = plain if pattern.pattern in _BUILT_IN else text
            for match in pattern.finditer(_without_dates(seen) if pattern.pattern == _LONG_NUMBER else seen):
                start, end = match.span(pattern.groupindex.get("only", 0))
                if start < end:
                    yield start, end

    def redacted_within(self, value: Any) -> Any:
        """Redacts every string and integer inside a JSON value."""
        if isinstance(value, dict):
            return {
                name: MASK if self._names_a_secret(name, each) else self.redacted_within(each)
                for name, each in value.items()
            }
        if isinstance(value, list):
            return list(map(self.redacted_within, value))
        return value if isinstance(value, float) or (masked := self.redacted(text := str(value))) == text else masked

    def _names_a_secret(self, name: str, value: Any) -> bool:
        """Whether the key marks the value as a secret, as in `{"password": "swordfish"}`."""
        text = f"{name}={value}"
        return isinstance(value, str | int) and any(span == (len(name) + 1, len(text)) for span in self.spans(text))

    def redacted(self, text: str) -> str:
        kept, cursor = [], 0
        for start, end in sorted(self.spans(text)):
            if start >= cursor:
                kept += [text[cursor:start], MASK]
            cursor = max(cursor, end)
        return "".join(kept) + text[cursor:]


def _without_dates(text: str) -> str:
    return _DATE.sub(lambda date: "x" * len(date[0]), text)

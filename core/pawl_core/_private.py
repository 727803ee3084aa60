"""Finds secrets and personal details, to keep them from the loss, lessons and judges. Patterns cannot find names."""

import re
from collections.abc import Iterator, Sequence

from pawl_core._config.learning import PrivacyConfig

# Repeats are bounded, so that a search takes time in proportion to the text.
_BUILT_IN = [
    # Email addresses.
    r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}",
    # Nine digits or more, as in phone, card, account and identity numbers.
    r"[+(]{0,2}\d(?:[ ().-]{0,2}\d){8,}",
    # IBANs and IPv4 addresses.
    r"\b[A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b",
    # Keys with a well-known prefix, JSON web tokens and private keys.
    r"\b(?:[srp]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|whsec_|AKIA|ASIA|AIza)[\w-]{12,}",
    r"\beyJ[\w-]{8,}(?:\.[\w-]+){0,2}",
    r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)",
    # Long unbroken runs of letters and digits.
    r"(?<![A-Za-z0-9])(?=[A-Za-z]{0,64}\d)(?=\d{0,64}[A-Za-z])[A-Za-z0-9]{24,}",
    # What is called a secret, and the password in a URL.
    r"""(?i)(?:pass(?:word|code|phrase)|\bpin|secret|api[ _-]?key|token)["']?(?: ?[:=]| is) ?["']?(?P<only>[^\s"']+)""",
    r"(?i)\bbearer (?P<only>[\w.~+/=-]{8,})",
    r"://[^\s/:@]{1,64}:(?P<only>[^\s/@]{1,256})@",
]


class PrivacyFilter:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    @classmethod
    def of(cls, config: PrivacyConfig) -> "PrivacyFilter":
        return cls([*(_BUILT_IN if config.filter else ()), *config.patterns])

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                start, end = match.span(pattern.groupindex.get("only", 0))
                if start < end:
                    yield start, end

    def redacted(self, text: str) -> str:
        kept, cursor = [], 0
        for start, end in sorted(self.spans(text)):
            if start >= cursor:
                kept += [text[cursor:start], "[private]"]
            cursor = max(cursor, end)
        return "".join(kept) + text[cursor:]

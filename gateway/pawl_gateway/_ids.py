"""Interaction ids. They are signed, so a rating can be accepted before its interaction is stored."""

import hmac
import secrets
import time

import orjson

COMPLETION, RESPONSE = "chatcmpl-", "resp_"
# What follows the prefix.
DIGITS = "[0-9a-f]{40}"
SIGNATURE_DIGITS = 16

_UNSTORED = "unstored "


class Ids:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def new(self, prefix: str = COMPLETION, *, stored: bool = True) -> str:
        """After the prefix, ids sort by time."""
        unsigned = f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"
        return unsigned + self._signature(unsigned if stored else _UNSTORED + unsigned)

    def is_ours(self, interaction_id: str) -> bool:
        return self._is_signed(interaction_id) or self.is_unstored(interaction_id)

    def is_unstored(self, interaction_id: str) -> bool:
        return self._is_signed(_UNSTORED + interaction_id)

    def seal(self, *facts: object) -> str:
        return self._signature(orjson.dumps(facts).decode())

    def _is_signed(self, text: str) -> bool:
        unsigned, signature = text[:-SIGNATURE_DIGITS], text[-SIGNATURE_DIGITS:]
        return hmac.compare_digest(signature.encode(), self._signature(unsigned).encode())

    def _signature(self, unsigned: str) -> str:
        return hmac.new(self._secret, unsigned.encode(), "sha256").hexdigest()[:SIGNATURE_DIGITS]

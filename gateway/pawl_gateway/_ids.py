"""Interaction ids. They are signed, so a rating can be accepted before its interaction is stored."""

import hmac
import secrets
import time

_PREFIX = "chatcmpl-"
_SIGNATURE_DIGITS = 16


class Ids:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def new(self) -> str:
        """Ids sort by time."""
        unsigned = f"{_PREFIX}{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"
        return unsigned + self._signature(unsigned)

    def is_ours(self, interaction_id: str) -> bool:
        unsigned, signature = interaction_id[:-_SIGNATURE_DIGITS], interaction_id[-_SIGNATURE_DIGITS:]
        return hmac.compare_digest(signature.encode(), self._signature(unsigned).encode())

    def _signature(self, unsigned: str) -> str:
        return hmac.new(self._secret, unsigned.encode(), "sha256").hexdigest()[:_SIGNATURE_DIGITS]

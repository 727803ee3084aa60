"""Interaction ids. They are signed, so a rating can be accepted before its interaction is stored."""

import hmac
import secrets
import time
from hashlib import blake2b

import orjson

from _pawl_core.records import COMPLETION_PREFIX

# The pattern of an id after its prefix.
ID_PATTERN = "[0-9a-f]{40}"
SIGNATURE_DIGITS = 16

_KEY_DIGITS = 4
_UNSTORED = "unstored "


class InteractionIds:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._signer = hmac.new(secret, digestmod="sha256")
        self._process = secrets.token_hex(3)
        self._last = 0

    def new(self, key: str, prefix: str = COMPLETION_PREFIX, *, stored: bool = True) -> str:
        """An id is the prefix, the time (by which ids sort), a process tag, a hash of the key, and a signature."""
        self._last = max(time.time_ns() // 1000, self._last + 1)
        unsigned = self._with_key(f"{prefix}{self._last:014x}{self._process}", key)
        return unsigned + self._signature(unsigned if stored else _UNSTORED + unsigned)

    def was_made_for(self, interaction_id: str, key: str) -> bool:
        """Whether the id was issued to this API key. The hash is short, so ask the store once the id is there."""
        unsigned = interaction_id[:-SIGNATURE_DIGITS]
        return unsigned == self._with_key(unsigned[:-_KEY_DIGITS], key)

    def is_ours(self, interaction_id: str) -> bool:
        return self._is_signed(interaction_id) or self.is_unstored(interaction_id)

    def is_unstored(self, interaction_id: str) -> bool:
        return self._is_signed(_UNSTORED + interaction_id)

    def sign(self, *values: object) -> str:
        """Signs any JSON values with the same secret."""
        return self._signature(orjson.dumps(values).decode())

    def _with_key(self, start: str, key: str) -> str:
        return start + blake2b(f"{start} {key}".encode(), key=self._secret, digest_size=_KEY_DIGITS // 2).hexdigest()

    def _is_signed(self, text: str) -> bool:
        unsigned, signature = text[:-SIGNATURE_DIGITS], text[-SIGNATURE_DIGITS:]
        return hmac.compare_digest(signature.encode(), self._signature(unsigned).encode())

    def _signature(self, unsigned: str) -> str:
        signer = self._signer.copy()
        signer.update(unsigned.encode())
        return signer.hexdigest()[:SIGNATURE_DIGITS]

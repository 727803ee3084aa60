"""A feedback token lets whoever holds it rate one reply, as one rater. It is signed, and not stored."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import astuple, dataclass
from typing import Self

import orjson

from _pawl_core import InteractionIds

_PREFIX = "pawl-feedback."


@dataclass(frozen=True)
class FeedbackToken:
    interaction: str
    # The name of the key that asked for it, with which it is revoked.
    key: str
    user: str | None
    expires: int
    # When its key had last been rotated. It ends with that secret.
    rotated: float | None

    def write(self, ids: InteractionIds) -> str:
        claims = _PREFIX + urlsafe_b64encode(orjson.dumps(astuple(self))).decode().rstrip("=")
        return f"{claims}.{ids.seal(claims)}"

    @classmethod
    def read(cls, text: str, ids: InteractionIds) -> Self | None:
        claims, _, seal = text.rpartition(".")
        if not (claims.startswith(_PREFIX) and hmac.compare_digest(seal.encode(), ids.seal(claims).encode())):
            return None
        return cls(*orjson.loads(urlsafe_b64decode(claims.removeprefix(_PREFIX) + "==")))

"""Keyed hashes that stand for users and keys, where a record must outlive the name."""

from hashlib import blake2b

import orjson


class Subjects:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def user(self, name: str) -> str:
        return self.of("user", name)

    def of(self, kind: str, *names: str | None) -> str:
        return blake2b(orjson.dumps([kind, *names]), key=self._secret, digest_size=16).hexdigest()

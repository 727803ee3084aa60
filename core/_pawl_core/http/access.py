"""Reads a request's key, and keeps web pages away from a server that has none."""

import hmac
import ipaddress
import os
from collections.abc import Collection, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from _pawl_core.errors import ApiError


def bearer_token(headers: Mapping[str, str]) -> str:
    """Returns the bearer token, or an empty string if there is none."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def has_bearer_token(headers: Mapping[str, str], key: str) -> bool:
    """Returns whether the bearer token is `key`, comparing in constant time."""
    return bool(key) and hmac.compare_digest(bearer_token(headers).encode("latin-1"), os.fsencode(key))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def require_local_origin(headers: Mapping[str, str], origins: Collection[str] = ()) -> None:
    """Refuses a Host or Origin that is not local. This guards a keyless server from web pages and DNS rebinding."""
    for name, prefix, allowed in (("host", "//", ()), ("origin", "", origins)):
        if (value := headers.get(name)) is not None and value not in allowed and not _is_local(prefix + value):
            raise ApiError(403, f"The {name.title()} header is not local, and this server has no key set.")


@lru_cache(maxsize=16)
def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False

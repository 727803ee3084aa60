"""Fetches images from the hosts that the operator lists, and from no other, whatever a redirect says."""

from functools import cached_property

import httpx2

from _pawl_core import MAX_IMAGE_BYTES, ImageError

_MAX_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}
# A compressed body could grow past the limit as it is unpacked.
_HEADERS = {"user-agent": "pawl", "accept": "image/*", "accept-encoding": "identity"}


class ImageFetcher:
    def __init__(self, allowed_hosts: list[str]) -> None:
        self._allowed = set(allowed_hosts)

    @cached_property
    def _transport(self) -> httpx2.AsyncHTTPTransport:
        """Unlike a client, it follows no redirect and keeps no cookie. With no idle connection, it needs no closing."""
        return httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_keepalive_connections=0))

    async def fetch(self, link: str, room: int) -> bytes:
        """`room` is the bytes that the request's images have left. No error quotes the URL, which may hold a token."""
        try:
            if (url := httpx2.URL(link)).scheme not in _PORTS:
                raise _failed("must begin with data:, as in data:image/png;base64, or with http")
            for redirects in range(_MAX_REDIRECTS + 1):
                if not self._is_allowed(url):
                    what = "redirects to a host" if redirects else "is no data: URL, and has a host"
                    raise _failed(f"{what} that images.allowed_hosts does not list")
                response = await self._transport.handle_async_request(httpx2.Request("GET", url, headers=_HEADERS))
                try:
                    if not response.has_redirect_location:
                        return await _body(response, min(room, MAX_IMAGE_BYTES))
                    url = url.join(response.headers["location"])
                finally:
                    await response.aclose()
        except (httpx2.InvalidURL, ValueError):
            raise _failed("is not valid") from None
        except httpx2.HTTPError as error:
            raise _failed(f"could not be fetched ({type(error).__name__})") from None
        raise _failed(f"redirects more than {_MAX_REDIRECTS} times")

    def _is_allowed(self, url: httpx2.URL) -> bool:
        """A host that is listed without a port is allowed only on its scheme's own."""
        if url.scheme not in _PORTS:
            return False
        host, port = url.raw_host.decode(), _PORTS[url.scheme] if url.port is None else url.port
        host = f"[{host}]" if ":" in host else host
        return f"{host}:{port}" in self._allowed or (port == _PORTS[url.scheme] and host in self._allowed)


async def _body(response: httpx2.Response, limit: int) -> bytes:
    if response.status_code != 200:
        raise _failed(f"was answered with {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > limit:
            most = f"{MAX_IMAGE_BYTES >> 20} MiB" if limit == MAX_IMAGE_BYTES else "a request's size, with the others"
            raise ImageError(f"A fetched image is larger than the limit of {most}.", "image_too_large")
    return bytes(body)


def _failed(why: str) -> ImageError:
    return ImageError(f"An image's URL {why}.", "invalid_image_url")

"""Admin routes that give the log's images. Elsewhere, the admin routes have only their names."""

import asyncio
import math
from io import BytesIO

from fastapi import APIRouter, Request, Response

from _pawl_agent import on_image_thread
from _pawl_core import ApiError, decode_image, image_urls, result_message
from _pawl_core.http import json_response
from _pawl_gateway.auth.middleware import key_of, require_agent
from _pawl_store import IMAGE_PREFIX, Key, Store

# By area, so that a long receipt stays legible. Browsers limit a canvas's side.
_PREVIEW_PIXELS, _PREVIEW_SIDE = 2_000_000, 8192
# An erased image must not stay in a browser's cache.
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def image_routes(store: Store) -> APIRouter:
    router = APIRouter(prefix="/admin")

    def stored(name: str) -> str:
        if (url := store.interactions.image(_with_prefix(name))) is None:
            raise _not_found()
        return url

    def held_by(interaction_id: str, name: str, key: Key) -> str:
        if (record := store.interactions.get(interaction_id, images=False)) is None:
            raise _not_found()
        require_agent(key, record.agent)
        prompts = (message for step in record.steps for message in step.messages)
        if _with_prefix(name) not in image_urls([*record.messages, *map(result_message, record.results), *prompts]):
            raise _not_found()
        return stored(name)

    @router.get("/images/{name}")
    def image(name: str) -> Response:
        return json_response({"url": stored(name)}, headers=_HEADERS)

    @router.get("/interactions/{interaction_id}/images/{name}")
    async def preview(request: Request, interaction_id: str, name: str) -> Response:
        """It is written anew, so a browser never parses a user's file."""
        url = await asyncio.to_thread(held_by, interaction_id, name, key_of(request))
        return Response(await on_image_thread(lambda: _preview(url)), headers=_HEADERS, media_type="image/jpeg")

    return router


def _preview(url: str) -> bytes:
    image = decode_image(url)
    side = min(max(image.size) * math.sqrt(_PREVIEW_PIXELS / math.prod(image.size)), _PREVIEW_SIDE)
    image.thumbnail((side, side))
    image.info.clear()
    image.save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _with_prefix(name: str) -> str:
    return IMAGE_PREFIX + name.removeprefix(IMAGE_PREFIX)


def _not_found() -> ApiError:
    return ApiError(404, "No image is stored under this name.", code="not_found")

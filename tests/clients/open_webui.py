"""A stand-in for Open WebUI, which is not run here. Its route, refusals and records follow the source of 0.12.4.

That is `routers/evaluations.py`, `models/feedbacks.py`, `utils/auth.py`, and `feedbackHandler` in the front end's
`ResponseMessage.svelte`.
"""

from itertools import count
from uuid import uuid4

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse

ADMIN_KEY = "sk-0123456789abcdef"
EXPORT = "/api/v1/evaluations/feedbacks/all/export"


class OpenWebUI:
    def __init__(self):
        self.records = []
        self.api_keys_enabled = True
        self._clock = count(1_790_000_000)
        self.app = FastAPI()
        self.app.get(EXPORT)(self._export)
        # As a proxy in front of it might.
        self.app.get("/moved" + EXPORT)(lambda: RedirectResponse("/new" + EXPORT))
        self.app.get("/{page:path}")(lambda: HTMLResponse("<!doctype html>"))

    def rate(self, message, rating, user="ann", model="support", shown=None, **annotation):
        now = next(self._clock)
        data = {"rating": rating, "model_id": model, "sibling_model_ids": None, "reason": None, "comment": None}
        meta = {"model_id": model, "message_id": message, "message_index": 2, "chat_id": "chat-1"}
        chat = {"history": {"messages": {message: {"role": "assistant", "content": shown}}}} if shown else {}
        record = {
            "id": str(uuid4()),
            "user_id": user,
            "version": 0,
            "type": "rating",
            "data": data | {"details": None} | annotation,
            "meta": meta | {"base_models": {model: None}},
            "snapshot": {"chat": {"id": "chat-1", "user_id": user, "title": "New Chat", "chat": chat}},
            "created_at": now,
            "updated_at": now,
        }
        self.records.append(record)
        return record

    def change(self, record, **annotation):
        record["data"] |= annotation
        record["updated_at"] = next(self._clock)

    def _export(self, request: Request):
        if request.headers.get("authorization") != f"Bearer {ADMIN_KEY}":
            raise HTTPException(401, "Your session has expired or the token is invalid. Please sign in again.")
        if not self.api_keys_enabled:
            raise HTTPException(403, "Use of API key is not enabled in the environment.")
        return sorted(self.records, key=lambda record: -record["updated_at"])

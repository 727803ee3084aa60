"""Programs that use Pawl over HTTP. `Pawl` and `AsyncPawl` are OpenAI's clients, with feedback and admin added."""

from pawl_clients._client import AsyncPawl, Pawl

__all__ = ["AsyncPawl", "Pawl"]

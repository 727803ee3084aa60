"""Makes a request's messages and tools into those that an engine is sent."""

from _pawl_core.chat.control_tokens import guard_of
from _pawl_core.chat.history import fit_history
from _pawl_core.chat.tool_schemas import fit_tools
from _pawl_core.formats import ModelFormat
from _pawl_core.json import Json


class Prompter:
    """A step logs its prompt escaped, but not fitted, so that it can be exported, or rendered for another model."""

    def __init__(self, model_format: ModelFormat | None) -> None:
        """Without a format, it does what is safe for every known family."""
        self.format = model_format
        self._guard = guard_of(model_format)

    def escape(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        return self._guard.messages(messages), tools and self._guard.tools(tools)

    def fit(self, messages: list[Json], tools: list[Json], *, for_reply: bool = True) -> tuple[list[Json], list[Json]]:
        """Takes an escaped prompt, and returns one that the model's chat template takes."""
        fitted = fit_history(messages, self.format, for_reply=for_reply)
        # Text that has moved to another role may no longer hold the tags that it did.
        return messages if fitted == messages else self._guard.messages(fitted), tools and fit_tools(tools, self.format)

    def for_engine(
        self, messages: list[Json], tools: list[Json], *, for_reply: bool = True
    ) -> tuple[list[Json], list[Json]]:
        return self.fit(*self.escape(messages, tools), for_reply=for_reply)


ANY_MODEL = Prompter(None)

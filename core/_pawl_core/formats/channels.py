"""A model with channels, such as gpt-oss, may split one reply into several messages, each with its own header."""

import re

from _pawl_core.formats.markup import TAG, first_tag

_MAX_HEADER_LENGTH = 128


class Channels:
    """Takes the header of an answer, and the markup round a thought, whose end is that of any message."""

    def __init__(self, answer_open: str, thought_open: str, message_end: str) -> None:
        first, *_, last = TAG.findall(answer_open)
        # Text that holds neither of these holds no markup.
        self.markers = [first, first_tag(message_end) or message_end]
        first, cut_end, last, opening, end = map(re.escape, (*self.markers, last, thought_open, message_end))
        self._markup = re.compile(
            rf"{opening}(?P<thought>.*?)(?={cut_end}|\Z)"
            rf"|{first}.{{0,{_MAX_HEADER_LENGTH}}}?(?:{last}|\Z)"
            rf"|{end}|{cut_end}.{{0,{len(message_end)}}}\Z",
            re.DOTALL,
        )

    def split(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[tuple[int, int]], list[str]]:
        """Returns the parts of `spans` that are meant for the user, and the thoughts among them."""
        prose, thoughts = [], []
        for start, end in spans:
            at = start
            for markup in self._markup.finditer(text, start, end):
                prose.append((at, markup.start()))
                thoughts.append((markup["thought"] or "").strip())
                at = markup.end()
            prose.append((at, end))
        return prose, thoughts

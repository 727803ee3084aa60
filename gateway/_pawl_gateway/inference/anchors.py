"""A looser name for a reply than a hash of its whole history, which holds when that history is changed or trimmed."""

import re
from hashlib import blake2b

from _pawl_core import Json, text_of

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_MOMENT = re.compile(
    rf"\b(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?T?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|{_MONTH} {_DAY}\b|{_DAY} {_MONTH}"
    r"|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day)|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm]\b)?"
)
# Searching for them holds up other requests, at about a tenth of a second for each megabyte.
_SEARCHED_CHARACTERS = 200_000


class Anchors:
    """Reads a history in order.

    A caller who is named is taken to be continuing wherever the same message got the same reply. Of one who is not,
    all must be the same but dates and times in system messages, since the rest may be all that says who they are.
    """

    def __init__(self, owner: bytes, *, is_named: bool) -> None:
        self._is_named = is_named
        self._start = blake2b(owner, digest_size=16, person=b"anchor")
        self._hash = self._start.copy()
        self._is_needed = is_named
        self._searched = 0

    def add(self, message: Json, essence: bytes) -> None:
        if not self._is_named:
            if message["role"] == "system":
                text, room = text_of(message), max(_SEARCHED_CHARACTERS - self._searched, 0)
                timeless, count = _MOMENT.subn("\0", text[:room])
                timeless, self._searched = timeless + text[room:], self._searched + len(text)
                essence, self._is_needed = f"{len(timeless)} {timeless}".encode(), self._is_needed or count > 0
            self._hash.update(essence)
        elif message["role"] != "system":
            self._hash = self._start.copy()
            self._hash.update(essence)

    def of_reply(self, essence: bytes) -> str | None:
        """For a reply to what has been read. None where it would find nothing that the whole history does not."""
        if not self._is_needed:
            return None
        continued = self._hash.copy()
        continued.update(essence)
        return continued.hexdigest()

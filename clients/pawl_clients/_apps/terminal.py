"""Terminal input and output that escapes control characters. Replies go to stdout, and all else to stderr."""

import re
import sys
from contextlib import suppress
from typing import TextIO

from pawl_clients._apps.api import ClientError

# Control characters other than tab and newline, and bidirectional marks. Each is escaped by itself, so a sequence
# that is split between two chunks is harmless too.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def as_text(text: str) -> str:
    return _CONTROL.sub(lambda found: _escaped(found[0]), text.replace("\r", ""))


def as_line(text: str) -> str:
    """Escapes every unprintable character, newlines too, so that the text can hide nothing and forge no line."""
    return "".join(each if each.isprintable() else _escaped(each) for each in text)


def _escaped(character: str) -> str:
    return ascii(character)[1:-1]


class Terminal:
    def __init__(self) -> None:
        self.interactive = sys.stdin.isatty()
        self._mid_line = False
        if self.interactive:
            # Importing it gives `input` line editing and history.
            with suppress(ImportError):
                import readline  # noqa: F401

    def read(self, prompt: str) -> str | None:
        """Returns the next line, or None at the end of the input."""
        try:
            line = self._line(prompt)
            line.encode()
        except EOFError:
            if self.interactive:
                _write(sys.stderr, "\n")
            return None
        except UnicodeError:
            raise ClientError(f"the input is not {sys.stdin.encoding} text") from None
        return line.strip()

    def stream(self, text: str) -> None:
        if shown := as_text(text):
            _write(sys.stdout, shown)
            self._mid_line = not shown.endswith("\n")

    def end_line(self) -> None:
        if self._mid_line:
            self.stream("\n")

    def note(self, *lines: str) -> None:
        self.end_line()
        _write(sys.stderr, "".join(f"{as_line(line)}\n" for line in lines))

    def _line(self, prompt: str) -> str:
        if self.interactive and sys.stdout.isatty():
            return input(prompt)
        if self.interactive:
            _write(sys.stderr, prompt)
        if not (line := sys.stdin.readline()):
            raise EOFError
        return line


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()

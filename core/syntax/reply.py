"""What a syntax reads from and writes to.

A reader is a generator that yields whenever it needs more text. So it is written as if the whole
reply were there, and its result cannot depend on where the text was cut into pieces.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from core.syntax.message import Message, ToolCall, join_calls
from core.syntax.tools import Tool, parse_json

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_BLANK = re.compile(r"\s*")


class Cursor:
    """A place in a text that is still growing."""

    def __init__(self) -> None:
        self._text, self._has_ended = "", False
        self.position = 0
        """A reader may go back to an earlier value."""

    def extend(self, text: str, last: bool) -> None:
        self._text, self._has_ended = self._text + text, last

    def peek(self, count: int = 1) -> Reading[str]:
        """Return the next characters. There are fewer only at the end."""
        while len(self._text) < self.position + count and not self._has_ended:
            yield
        return self._text[self.position : self.position + count]

    def skip_blank(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.position = _BLANK.match(self._text, self.position).end()  # type: ignore[union-attr]

    def take(self, *words: str) -> Reading[bool]:
        """Pass the words if they all come next, each after any whitespace. If not, stay."""
        start = self.position
        for word in words:
            yield from self.skip_blank()
            for character in word:
                if (yield from self.peek()) != character:
                    self.position = start
                    return False
                self.position += 1
        return True

    def take_if_last(self, word: str) -> Reading[bool]:
        """Pass what is left, if that is only whitespace and the start of a cut-off word."""
        start = self.position
        yield from self.skip_blank()
        rest = yield from self.peek(len(word))
        is_last = len(rest) < len(word) and word.startswith(rest)
        self.position = self.position + len(rest) if is_last else start
        return is_last

    def until(self, *markers: str, write: Callable[[str], object]) -> Reading[str | None]:
        """Write the text before the first marker. Pass that and return it, or None at the end."""
        whole, or_begun = _patterns(markers)
        while True:
            found = (whole if self._has_ended else or_begun).search(self._text, self.position)
            start, self.position = self.position, found.start() if found else len(self._text)
            if start < self.position:
                write(self._text[start : self.position])
            if found and found[1]:
                self.position = found.end()
                return found[1]
            if self._has_ended:
                return None
            yield


@functools.lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds the markers. The other also finds the start of one at the text's end."""
    whole = "|".join(map(re.escape, sorted(markers, key=len))) or "(?!)"
    starts = "|".join(re.escape(m[:n]) for m in markers for n in range(1, len(m))) or "(?!)"
    return re.compile(f"({whole})"), re.compile(rf"({whole})|(?:{starts})\Z")


class Reply(Cursor):
    """A reply's text, and the message that is being made of it."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        super().__init__()
        self.tools = tools
        self.calls_begun = 0
        self.is_at_line_start = True
        """Whether the content has only whitespace since the last newline or call."""

        self._reasoning, self._content = _Trimmed(), _Trimmed()
        self._calls: list[ToolCall] = []
        self._name = ""
        self._arguments: list[str] = []

    def think(self, text: str) -> None:
        self._reasoning.add(text)

    def say(self, text: str) -> None:
        self._content.add(text)
        if not self.tools:  # No call can follow, so whitespace need not wait.
            self._content.release()
        _, newline, line = text.rpartition("\n")
        self.is_at_line_start = (self.is_at_line_start or bool(newline)) and not line.strip()

    def begin_call(self, name: str) -> None:
        """From here on the text belongs to a call, which counts as cut off until `end_call`."""
        self._content.drop()
        self.calls_begun, self.is_at_line_start = self.calls_begun + 1, True
        self._name, self._arguments = name, []
        self.add_arguments("")

    def add_arguments(self, text: str) -> None:
        """Add JSON text to the call's arguments."""
        self._arguments.append(text)
        self._add_part(text, is_complete=False)

    def end_call(self) -> None:
        with contextlib.suppress(ValueError):
            if isinstance(parse_json("".join(self._arguments)), dict):
                self._add_part("", is_complete=True)

    def collect(self) -> Message:
        """Return what has been written since the last time."""
        if self._has_ended and not self.calls_begun:
            self._content.release()
        calls, self._calls = self._calls, []
        joined = join_calls(calls) if calls else ()
        return Message(self._content.collect(), self._reasoning.collect(), joined)

    def _add_part(self, text: str, is_complete: bool) -> None:
        offset = len(self._content.ready)
        self._calls.append(ToolCall(self.calls_begun - 1, self._name, text, is_complete, offset))


class _Trimmed:
    """Text whose trailing whitespace is held back, since a tag may follow and swallow it."""

    def __init__(self) -> None:
        self.ready = self._held = ""

    def add(self, text: str) -> None:
        if trimmed := text.rstrip():
            self.ready, self._held = self.ready + self._held + trimmed, ""
        self._held += text[len(trimmed) :]

    def release(self) -> None:
        self.ready, self._held = self.ready + self._held, ""

    def drop(self) -> None:
        self._held = ""

    def collect(self) -> str:
        ready, self.ready = self.ready, ""
        return ready

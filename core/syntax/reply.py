"""What a syntax reads from and writes to.

A reader is a generator that yields whenever it needs more text. So it is written as if the whole
reply were there, and its result cannot depend on where the text was cut into pieces.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from typing import TypeVar

from core.syntax.message import Message, ToolCall, join_calls
from core.syntax.tools import Tool, parse_json

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_BLANK = re.compile(r"\s*")


class Cursor:
    """A place in a text that is still growing."""

    def __init__(self, special: Collection[str] = (), exact: Collection[str] = ()) -> None:
        """The `special` tags are tokens. Those that are `exact` are only text if spelled out."""
        self._text, self._has_ended = "", False
        self._special, self._exact = special, exact
        self._tokens_at: set[int] = set()
        self.position = 0
        """A reader may go back to an earlier value."""

        self.has_run_out = False
        """Whether a reader has looked for more text than the whole reply has."""

    def extend(self, text: str, last: bool, tokens_at: Iterable[int] = ()) -> None:
        self._tokens_at.update(len(self._text) + place for place in tokens_at)
        self._text, self._has_ended = self._text + text, last

    def follows_token(self, tag: str) -> bool:
        """Whether the tag that was just passed is a special token, and not spelled out."""
        return tag in self._special and self.position - len(tag) in self._tokens_at

    def peek(self, count: int = 1) -> Reading[str]:
        """Return the next characters. There are fewer only at the end."""
        while len(self._text) < self.position + count:
            if self._has_ended:
                self.has_run_out = True
                break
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
            if self._is_mere_text(word):
                self.position = start
                return False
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
                if not self._is_mere_text(found[1]):
                    return found[1]
                write(found[1])
            elif self._has_ended:
                self.has_run_out = True
                return None
            else:
                yield

    def prose_until(self, *markers: str, write: Callable[[str], object]) -> Reading[str | None]:
        """As `until`, but special tokens that are no markers are left out."""
        while marker := (yield from self.until(*markers, *self._special, write=write)):
            if marker in markers:
                break
            if not self.follows_token(marker):
                write(marker)
        return marker

    def _is_mere_text(self, passed: str) -> bool:
        return passed in self._exact and not self.follows_token(passed)


@functools.lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds the markers. The other also finds the start of one at the text's end."""
    whole = "|".join(map(re.escape, sorted(markers, key=len))) or "(?!)"
    starts = "|".join(re.escape(m[:n]) for m in markers for n in range(1, len(m))) or "(?!)"
    return re.compile(f"({whole})"), re.compile(rf"({whole})|(?:{starts})\Z")


class Reply(Cursor):
    """A reply's text, and the message that is being made of it."""

    def __init__(
        self, tools: Mapping[str, Tool], special: Collection[str] = (), exact: Collection[str] = ()
    ) -> None:
        super().__init__(special, exact)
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

    def end_reasoning(self) -> None:
        """Any further reasoning begins a new paragraph."""
        self._reasoning.drop()
        self._reasoning.end_paragraph()

    def end_content(self) -> None:
        """Any further content begins a new paragraph."""
        self._content.end_paragraph()
        self.is_at_line_start = True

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
        self.ready = self._held = self._separator = ""
        self._is_empty = True

    def add(self, text: str) -> None:
        if text:
            text, self._separator, self._is_empty = self._separator + text, "", False
        if trimmed := text.rstrip():
            self.ready, self._held = self.ready + self._held + trimmed, ""
        self._held += text[len(trimmed) :]

    def end_paragraph(self) -> None:
        self._separator = "" if self._is_empty else "\n\n"

    def release(self) -> None:
        self.ready, self._held = self.ready + self._held, ""

    def drop(self) -> None:
        self._held = ""

    def collect(self) -> str:
        ready, self.ready = self.ready, ""
        return ready

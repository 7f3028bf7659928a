"""Where a model's thinking begins and ends, read from token ids."""

import enum
import itertools
import re
from collections.abc import Sequence

from core.text.worker import Spellings

OPEN, CLOSE = b"<think>", b"</think>"
GAP = 4
"""The most whitespace characters after a tag within its token, and again before the answer."""

_BLANK = re.compile(rb"[ \t\r\n]{0,%d}" % GAP)
_OPENS_TURN = re.compile(rb"( ?\w+\n)?\s*" + OPEN)
"""A turn that thinks has nothing before the tag but, in some templates, a line with its role."""


class Thought(enum.Enum):
    """What a prompt leaves to come before the answer."""

    NONE = enum.auto()
    OPTIONAL = enum.auto()
    BEGUN = enum.auto()


class Thinking:
    """The tags as bytes, so that it makes no difference how a vocabulary splits them."""

    def __init__(self, spellings: Spellings) -> None:
        added = {i: name.encode() for i, name in spellings.added.items()}
        self.tags = {i: name for i, name in added.items() if name in (OPEN, CLOSE)}
        self._texts = spellings.texts | self.tags
        self._markers = {
            i for i, name in added.items() if i not in spellings.texts or name.startswith(b"<")
        } - self.tags.keys()
        self._is_known = OPEN.decode() in spellings.chat_template
        closers = {i: text for i, text in self._texts.items() if CLOSE[-1:] in text}
        self.overruns = {
            begun: [i for i, text in closers.items() if _overruns(begun + text)]
            for begun in (CLOSE[:length] for length in range(len(CLOSE)))
        }
        """For each start of the closing tag, the tokens that would end it and begin the answer."""

    def text(self, token: int) -> bytes:
        return self._texts.get(token, b"")

    def after(self, prompt: Sequence[int]) -> Thought:
        """Judge by the last turn, which follows the last token that could mark one."""
        ids = list(itertools.takewhile(lambda i: i not in self._markers, reversed(prompt)))
        turn = b"".join(map(self.text, reversed(ids))).rstrip()
        if turn.endswith(OPEN) or (_OPENS_TURN.match(turn) and CLOSE not in turn):
            return Thought.BEGUN
        return Thought.OPTIONAL if self._is_known and not turn.endswith(CLOSE) else Thought.NONE

    def closing(self, begun: bytes, token: int) -> bytes | None:
        """Return as much of the closing tag as the text now ends with, or None once it is whole."""
        text = begun + self.text(token)
        return None if CLOSE in text else max(filter(text.endswith, self.overruns), key=len)


def _overruns(text: bytes) -> bool:
    return not _BLANK.fullmatch(text.partition(CLOSE)[2])

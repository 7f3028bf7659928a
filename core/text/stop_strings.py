"""Ending a reply's text before a stop string, even if that arrives in several pieces."""

from collections.abc import Sequence

from core.text.detokenizer import Detokenizer


class ReplyText:
    """A detokenizer whose text ends where the first stop string begins."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._held, self._length = "", 0
        self.stop_string: str | None = None
        """The one that has been found."""

    def add(self, ids: Sequence[int], last: bool) -> str:
        """Add tokens, and return the new text that is final.

        Text that may yet become a stop string is held back, unless these tokens are the `last`.
        """
        if self.stop_string:
            return ""
        self._length += len(piece := self._detokenizer.add(ids, last))
        text = self._held + piece
        if not self._stops:
            return text
        so_far = text + self._detokenizer.peek()
        if found := [(start, stop) for stop in self._stops if (start := so_far.find(stop)) >= 0]:
            start, self.stop_string = min(found)
            return so_far[:start]
        partial = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        end = len(text) if last else next(partial, len(text))
        self._held = text[end:]
        return text[:end]

    def decoded_length(self) -> int:
        """How many characters the tokens so far make, with those that are held back or cut."""
        return self._length + len(self._detokenizer.peek())

"""From tokens to text, whole or piece by piece."""

import re
from collections.abc import Callable, Mapping, Sequence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Detokenizer:
    """The text that a reply adds to its prompt, as the tokenizer decodes the two together.

    A token's text depends on those before it (a leading space, the rest of a character), so each
    piece is decoded behind the previous one, which is then cut off.

    Byte-fallback tokenizers decode a run of byte tokens as one, and a single bad byte turns all of
    it into U+FFFD. So the context never starts inside a run, and a piece never ends inside one.
    """

    def __init__(
        self, tokens: Mapping[int, str], join: Callable[[list[str]], str], prompt: Sequence[int]
    ) -> None:
        """An id that `tokens` lacks has no text. `join` is the tokenizer's decoder."""
        self._tokens, self._join = tokens, join
        self._pending: list[str] = []
        self._context: list[str] = []
        for token in (tokens[i] for i in reversed(prompt) if i in tokens):
            self._context.append(token)
            if len(self._context) >= _CHARACTER_BYTES and not _BYTE_TOKEN.fullmatch(token):
                break
        self._context.reverse()

    def add(self, ids: Sequence[int], last: bool) -> str:
        """Add tokens, and return the new text that is final.

        With `last`, return all that is left.
        """
        self._pending += [self._tokens[i] for i in ids if i in self._tokens]
        if not self._pending or (not last and _BYTE_TOKEN.fullmatch(self._pending[-1])):
            return ""
        piece = self._pending_text()
        if not last and (not piece or piece.endswith(_REPLACEMENT)):
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def peek(self) -> str:
        """Return the whole characters that `add` has kept back, in case a bad byte follows."""
        return self._pending_text().rstrip(_REPLACEMENT) if self._pending else ""

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        if not before.endswith(_REPLACEMENT):
            # A bad byte has spoilt a run that began in the prompt.
            return self._decode(self._pending)
        # The prompt ends inside a character, which now is whole and belongs to the reply.
        heads = [self._decode(self._context[:-cut]) for cut in range(1, _CHARACTER_BYTES)]
        shown = filter(after.startswith, [before.removesuffix(_REPLACEMENT), *heads])
        return after[max(map(len, shown), default=len(before)) :]

    def _decode(self, tokens: list[str]) -> str:
        return self._join(tokens) if tokens else ""

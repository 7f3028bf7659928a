"""The part of a tokenizer that turns a reply's tokens into text."""

import abc
import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence

from core.syntax.markup import Markup, markup_of
from core.text.detokenizer import Detokenizer
from core.text.spelling import speller
from core.text.worker import TokenizerInfo


class TokenTable(abc.ABC):
    """It works in this process, except for the few tokenizers that are written in Python."""

    def __init__(self, info: TokenizerInfo) -> None:
        self.info = info

    @abc.abstractmethod
    def join_in_worker(self, tokens: list[str]) -> str:
        """Have the tokenizer's own process make text of the tokens."""

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """The names of the tokens that a reply's text leaves out."""
        return {i: name for i, name in self.info.added.items() if i not in self.info.tokens}

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        return {name: i for i, name in self.special_tokens.items()}

    @functools.cached_property
    def markup(self) -> Markup:
        return markup_of(self.info.chat_template)

    def detokenizer(self, prompt: Sequence[int], shown: Collection[str] = ()) -> Detokenizer:
        """Return a detokenizer that leaves out all special tokens but the `shown` ones."""
        tokens: Mapping[int, str] = self.info.tokens
        if shown and (tags := {i: t for i, t in self.special_tokens.items() if t in shown}):
            tokens = ChainMap(self.info.tokens, tags)
        return Detokenizer(tokens, self._join, prompt)

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be part of a character. A special one has its name."""
        if (spelled := self.info.tokens.get(token)) is None:
            return self.special_tokens.get(token, "").encode()
        return self._spell(spelled)

    @functools.cached_property
    def _spell(self) -> Callable[[str], bytes]:
        return speller(self._join) or (lambda token: self._join([token]).encode())

    def _join(self, tokens: list[str]) -> str:
        if decoder := self.info.decoder:
            return str(decoder.decode(tokens))
        return self.join_in_worker(tokens)

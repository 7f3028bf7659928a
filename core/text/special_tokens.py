"""Encoding a chat so that only the template's own special tokens count, and no message's.

Once a chat is rendered, a user's `<|im_end|>` looks like the template's. Nor is it enough to search
the messages, since a template may join, trim or cut them, and so put one together. A chat is
therefore rendered a second time, with a mask in place of each character of the caller's that could
begin a special token. Those that appear in that text are the template's own.
"""

import functools
import re
import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Any

from core.errors import ArchfitError

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class SpecialTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._tokens = {i: t for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._id_of = {token.content: i for i, token in self._tokens.items()}
        self.ids = self._tokens.keys()
        # Digits come through every filter unchanged, and nobody can guess these.
        self._mask, self._alias = (str(10**24 + secrets.randbelow(10**24)) for _ in range(2))

    def mask(self, value: Any) -> Any:
        """Every string in a piece of JSON data, keys included."""
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.mask, value))
        if isinstance(value, str):
            return self._openers.sub(lambda match: f"{self._mask}{ord(match[0]):07}", value)
        return value

    def encode(self, text: str, masked: str) -> list[int]:
        """Takes both renderings. Unless the caller wrote a special token, ids are as usual."""
        ids: list[int] = self._tokenizer(text, add_special_tokens=False).input_ids
        own = Counter(self._id_of[token] for token in self._pattern.findall(masked))
        forged = Counter(i for i in ids if i in self.ids) - own
        unknown = self._tokenizer.unk_token
        if unknown and text.count(unknown) <= masked.count(unknown):
            del forged[self._tokenizer.unk_token_id]  # it also stands for what the vocabulary lacks
        return self._encode_only(masked, own) if forged else ids

    def _encode_only(self, masked: str, own: Iterable[int]) -> list[int]:
        """The template's tokens go by aliases, while the tokenizer takes their names for text.

        Encoding the pieces between them one by one would give each a leading space of its own.
        """
        from tokenizers import AddedToken

        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            kind = type(tokenizer).__name__
            raise ArchfitError(f"a message has a special token, which {kind} cannot encode as text")
        aliases = {i: f"{self._alias}{i:010}" for i in own}
        for i, alias in aliases.items():
            sides = {"lstrip": self._tokens[i].lstrip, "rstrip": self._tokens[i].rstrip}
            if tokenizer.backend_tokenizer.token_to_id(alias) is None:
                tokenizer.add_tokens([AddedToken(alias, normalized=False, **sides)])
        text = self._pattern.sub(lambda match: aliases[self._id_of[match[0]]], masked)
        text = re.sub(rf"{self._mask}(\d{{7}})", lambda match: chr(int(match[1])), text)
        meant = {tokenizer.convert_tokens_to_ids(alias): i for i, alias in aliases.items()}
        ids = []
        for i in tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids:
            if i in self.ids and i != tokenizer.unk_token_id:  # a Unigram model has them as pieces
                ids += tokenizer.convert_tokens_to_ids(list(self._tokens[i].content))
            else:
                ids.append(meant.get(i, i))
        return ids

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(self._id_of))

    @functools.cached_property
    def _openers(self) -> re.Pattern[str]:
        """Matches a character that is to be masked.

        That is the `<` of `<|im_end|>` wherever it stands, and the first `|` of `|im_end|`, which a
        template might put in brackets. Other tags that the template names, such as `</think>`, are
        spared, since it may look for them.
        """
        starts = {token if token[0].isalnum() else token[0] for token in self._id_of}
        starts |= {t[1:-1] for t in self._id_of if _TAG.fullmatch(t) and not t[1].isalnum()}
        spared = {
            tag
            for tag in _TAG.findall(str(self._tokenizer.chat_template))
            if not self._pattern.search(tag) and not any(tag in token for token in self._id_of)
        }
        return re.compile(f"(?!{_any_of(spared)})(?={_any_of(starts)}).", re.DOTALL)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, as the tokenizer does. Of no texts, it never matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"

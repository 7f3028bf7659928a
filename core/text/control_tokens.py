"""Encoding a chat so that only the template's own control tokens count, and no message's.

Once a chat is rendered, a user's `<|im_end|>` looks like the template's. Nor is it enough to search
the messages, since a template may join, trim or cut them, and so assemble a control token. A chat
is therefore rendered a second time, with the caller's text masked: `a < b` becomes `a S0000060 b`,
where S is a secret number and 60 is the code of `<`. The control tokens that appear in that text
are the template's own. Digits come through every filter of a template unchanged.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import AddedToken

from core.errors import ArchfitError
from core.text.chat import Conversation

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_DIGITS = 7  # enough for any character's code, or token's id


class ControlTokens:
    def __init__(self, tokenizer: Any, plain_turns: str) -> None:
        """`plain_turns` is the template's text for a chat that has nothing else."""
        self._tokenizer = tokenizer
        self._tokens = _control_tokens(tokenizer, plain_turns)
        self._id_of = names = {token.content: i for i, token in self._tokens.items()}
        self._whole = re.compile(_any_of(names))
        self._starts = re.compile(f"(?={self._whole.pattern}).", re.DOTALL)
        self._mask, self._alias = (str(10**24 + secrets.randbelow(10**24)) for _ in range(2))

        # The `<` of `<|im_end|>` is masked wherever it stands. The template's other tags, such as
        # `</think>`, are spared, since it may look for them.
        source = self._whole.sub("", str(tokenizer.chat_template))
        spared = [tag for tag in _TAG.findall(source) if not any(tag in name for name in names)]
        starts = {name if name[0].isalnum() else name[0] for name in names}
        self._openers = re.compile(f"(?!{_any_of(spared)})(?={_any_of(starts)}).", re.DOTALL)
        # Some templates put the keys of a schema in brackets, so `|im_end|` is masked as a key.
        inner = {name[1:-1] for name in names if _TAG.fullmatch(name)}
        self._keys = inner - set(re.findall(r"\w+", source))

    def render(self, chat: Conversation, render: Callable[[Conversation], str]) -> str:
        """Render the chat, even if the template refuses a message that spells a control token."""
        try:
            return render(chat)
        except Exception:
            if (masked := Conversation(*self._masked(list(chat), self._starts))) == chat:
                raise
        return self._unmasked(render(masked))

    def encode(
        self, chat: Conversation, text: str, render: Callable[[Conversation], str]
    ) -> list[int]:
        """Encode `text`, the chat's rendering. Control tokens that a message forged stay text."""

        def masked_by(pattern: re.Pattern[str]) -> str:
            masked = Conversation(*self._masked(list(chat), pattern))
            return text if masked == chat else render(masked)

        ids: list[int] = self._tokenizer(text, add_special_tokens=False).input_ids
        masked = masked_by(self._openers)
        if self._has_forged(ids, text, masked) and self._unmasked(masked) != text:
            # The masks changed what the template does, so mask only whole control tokens.
            masked = masked_by(self._starts)
        return self._encode_masked(masked) if self._has_forged(ids, text, masked) else ids

    def _masked(self, value: Any, pattern: re.Pattern[str], is_key: bool = False) -> Any:
        """Mask every string in a piece of JSON data."""
        if isinstance(value, dict):
            items = value.items()
            return {self._masked(k, pattern, True): self._masked(v, pattern) for k, v in items}
        if isinstance(value, list):
            return [self._masked(item, pattern) for item in value]
        if not isinstance(value, str):
            return value
        if is_key and value in self._keys:
            pattern = re.compile(r"^.")
        return pattern.sub(lambda match: f"{self._mask}{ord(match[0]):0{_DIGITS}}", value)

    def _unmasked(self, text: str) -> str:
        return re.sub(rf"{self._mask}(\d{{{_DIGITS}}})", lambda match: chr(int(match[1])), text)

    def _has_forged(self, ids: list[int], text: str, masked: str) -> bool:
        own = Counter(self._id_of[name] for name in self._whole.findall(masked))
        forged = Counter(i for i in ids if i in self._tokens) - own
        unknown = self._tokenizer.unk_token
        if unknown and text.count(unknown) <= masked.count(unknown):
            del forged[self._tokenizer.unk_token_id]  # it also stands for what the vocabulary lacks
        return bool(forged)

    def _encode_masked(self, masked: str) -> list[int]:
        """Encode with aliases for the template's control tokens, and their names as plain text.

        Encoding the pieces between them one by one would give each a leading space of its own.
        """
        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            kind = type(tokenizer).__name__
            raise ArchfitError(f"a message has a special token, which {kind} cannot encode as text")
        backend = tokenizer.backend_tokenizer
        backend.add_special_tokens([token for token in self._tokens.values() if not token.special])
        aliases, meant = {}, {}
        for name in set(self._whole.findall(masked)):
            token = self._tokens[i := self._id_of[name]]
            aliases[name] = alias = f"{self._alias}{i:0{_DIGITS}}"
            sides = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            backend.add_tokens([AddedToken(alias, normalized=False, **sides)])
            meant[backend.token_to_id(alias)] = i
        text = self._unmasked(self._whole.sub(lambda match: aliases[match[0]], masked))
        ids = []
        for i in tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids:
            if i in self._tokens and i != tokenizer.unk_token_id:  # a Unigram model's own piece
                ids += tokenizer.convert_tokens_to_ids(list(self._tokens[i].content))
            else:
                ids.append(meant.get(i, i))
        return ids


def _control_tokens(tokenizer: Any, plain_turns: str) -> dict[int, Any]:
    """Return the special tokens by id, with any that mark turns without being called special.

    A pair such as `<think>` and `</think>` marks a part of a message, which a caller may write.
    """
    added, named = tokenizer.added_tokens_decoder, set(tokenizer.all_special_ids)
    closing = {token.content for token in added.values() if token.content.startswith("</")}

    def marks_turns(name: str) -> bool:
        is_paired = name in closing or f"</{name[1:]}" in closing
        return name in plain_turns and bool(_TAG.fullmatch(name)) and not is_paired

    return {i: t for i, t in added.items() if t.special or i in named or marks_turns(t.content)}


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, as the tokenizer does. Of no texts, it never matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"

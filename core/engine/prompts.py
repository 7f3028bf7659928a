"""Prompts as users give them, turned into checked token ids."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from core.errors import ArchfitError, PromptTooLong
from core.models.layers import Model
from core.text import conversation
from core.text.tokenizer import Tokenizer
from core.text.tool_calling import ToolCalling

Prompt = str | Iterable[int] | Iterable[Mapping[str, Any]] | Mapping[str, Any]
"""Text, token ids, chat messages, or a tokenizer's output with its `input_ids`."""

_MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN = 1_000_000, 16
"""These bound the characters of a prompt before it is tokenized.

Text has about four characters to a token, and tokenizing a million takes about a second.
"""


def as_list(prompts: Any) -> list[Prompt]:
    """Return the prompts as a list, wrapping a single prompt in one."""
    if isinstance(prompts, str):
        return [prompts]
    if _is_encoding(prompts):
        return _rows(prompts)
    items = _items(prompts)
    return items if not items or any(map(_is_prompt, items)) else [items]


def only_one(prompt: Any) -> Prompt:
    """Return the single prompt, unwrapping it from a list of one."""
    first, *others = as_list(prompt) or [[]]
    if others:
        raise ArchfitError(f"this takes one prompt, not {1 + len(others)}; generate takes several")
    return first


def checked_ids(tokens: Iterable[Any], vocabulary: int, name: str) -> list[int]:
    try:
        ids = list(map(operator.index, tokens))
    except TypeError as error:
        raise ArchfitError(f"{name} has a token id that is no integer: {error}") from error
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocabulary:
            raise ArchfitError(
                f"{name} has the token id {token}, which is out of range: "
                f"the vocabulary is 0 to {vocabulary - 1}"
            )
    return ids


@attrs.frozen
class PromptReader:
    tokenizer: Tokenizer
    model: Model
    calling: ToolCalling
    tools: list[Any] | None = attrs.field(default=None, converter=conversation.schemas)
    template_args: Mapping[str, Any] | None = None

    def tokens(self, prompt: Prompt, room: int | None, name: str) -> list[int]:
        """Return the prompt's ids, which must leave `room` in the context unless that is None.

        Errors call it `name`.
        """
        model, tokens = self.model, self._encode(prompt, name)
        if not tokens:
            raise ArchfitError(f"{name} is empty")
        if room is not None and len(tokens) + room > model.max_context:
            outcome = "is past" if len(tokens) > model.max_context else "leaves no room in"
            raise PromptTooLong(
                f"{name} has {len(tokens)} tokens, which {outcome} the context of "
                f"{model.max_context} (max_context, capped by the model's own limit)"
            )
        return checked_ids(tokens, model.vocabulary, name)

    @property
    def _max_characters(self) -> int:
        return max(_MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN * self.model.max_context)

    def _encode(self, prompt: Prompt, name: str) -> list[Any]:
        if _is_encoding(prompt):
            prompt = only_one(prompt)
        items = [] if isinstance(prompt, str) else _items(prompt)
        if items and conversation.is_message(items[0]):
            text = conversation.as_json(items, self.tools, self.template_args)
            chat = self.calling.adapt(conversation.from_json(self._checked(text, name)))
            return self.tokenizer.encode_chat(chat, self._max_characters)
        # Token ids may be a chat's from `tokenize`, whose reply is then read with the same tools.
        if self.template_args or (self.tools and isinstance(prompt, str)):
            raise ArchfitError(f"tools and template_args need chat messages, and {name} has none")
        if not (isinstance(prompt, str) and prompt):
            return items
        if tokens := self.tokenizer.encode(self._checked(prompt, name)):
            return tokens
        raise ArchfitError(f"the tokenizer has no token for any of the text of {name}")

    def _checked(self, text: str, name: str) -> str:
        if len(text) > self._max_characters:
            raise PromptTooLong(
                f"{name} has {len(text):,} characters, and the limit is {self._max_characters:,} "
                f"for the context of {self.model.max_context}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArchfitError(f"{name} is not valid Unicode: {error}") from error
        return text


def _is_encoding(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value and "role" not in value


def _is_prompt(item: Any) -> bool:
    """Whether a list's item is a whole prompt, and not a token or a message of one."""
    if isinstance(item, int) or getattr(item, "ndim", None) == 0:
        return False
    return _is_encoding(item) or (isinstance(item, Iterable) and not conversation.is_message(item))


def _rows(encoding: Mapping[str, Any]) -> list[Any]:
    """Return the rows of a tokenizer's output, without their padding."""
    if media := [key for key in encoding if key.startswith(("pixel_values", "input_features"))]:
        raise ArchfitError(f"the prompt has {media[0]}; only text is read")
    rows = list(map(_items, as_list(encoding["input_ids"])))
    if encoding.get("attention_mask") is None:
        return rows
    masks = list(map(_items, as_list(encoding["attention_mask"])))
    if list(map(len, rows)) != list(map(len, masks)):
        raise ArchfitError("the prompt's attention_mask does not have the shape of its input_ids")
    return [list(itertools.compress(*pair)) for pair in zip(rows, masks, strict=True)]


def _items(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value  # tensors and arrays
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping):
        kind = type(value).__name__
        raise ArchfitError(f"a prompt is text, or a list of token ids or chat messages, not {kind}")
    return list(value)

"""Prompts as users give them, turned into checked token ids."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from core.checkpoint.tokenizer import Tokenizer
from core.errors import ArchfitError
from core.model.layers import Model

Prompt = str | Iterable[int] | Iterable[Mapping[str, str]]
"""Text, token ids, or chat messages."""


def as_list(prompts: Any) -> list[Prompt]:
    """A lone prompt is a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    items = _items(prompts)
    lone = items and all(
        isinstance(item, Mapping) or not isinstance(item, Iterable) for item in items
    )
    return [items] if lone else items


def to_tokens(
    prompt: Prompt, tokenizer: Tokenizer, model: Model, room: int, name: str
) -> list[int]:
    """The prompt's tokens, which leave `room` more in the context. Errors call it `name`."""
    tokens: list[int]
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt) if prompt else []
    elif (items := _items(prompt)) and isinstance(items[0], Mapping):
        tokens = tokenizer.encode_chat(items)
    else:
        try:
            tokens = list(map(operator.index, items))
        except TypeError as error:
            raise ArchfitError(f"{name} has a token id that is no integer: {error}") from error

    if not tokens:
        raise ArchfitError(f"{name} is empty")
    if len(tokens) + room > model.max_context:
        outcome = "is past" if len(tokens) > model.max_context else "leaves no room in"
        raise ArchfitError(
            f"{name} has {len(tokens)} tokens, which {outcome} the context of "
            f"{model.max_context} (max_context, capped by the model's own limit)"
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.vocabulary:
            raise ArchfitError(
                f"{name} has the token id {token}, which is out of range: "
                f"the vocabulary is 0 to {model.vocabulary - 1}"
            )
    return tokens


def _items(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value  # tensors and arrays
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping):
        kind = type(value).__name__
        raise ArchfitError(f"a prompt is text, or a list of token ids or chat messages, not {kind}")
    return list(value)

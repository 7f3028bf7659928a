"""Copies of a tokenizer's files, as transformers can read them."""

import json
from typing import Any

from core.checkpoint.files import parse_object, read_text, read_whole
from core.checkpoint.repository import Repository
from core.checkpoint.tokenizer_files import SETTINGS, find_tokenizer_files

_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
"""All that a tokenizer takes from config.json."""


def plain_copies(repository: Repository) -> dict[str, bytes]:
    """Return the files by name.

    Text becomes plain UTF-8: transformers fails on a BOM or prints it.
    """
    copies = {}
    for name, path in find_tokenizer_files(repository).items():
        content = read_whole(path) if name.endswith(".model") else read_text(path).encode()
        if name in SETTINGS:
            values = parse_object(content, str(path), unique_keys=False)
            content = json.dumps(_accepted(name, values)).encode()
        copies[name] = content
    return copies


def _accepted(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Drop or repair the settings that transformers refuses, although they change no id."""
    # transformers would validate the model's sizes, and refuse 128.0 for 128.
    if name == "config.json":
        return {key: values[key] for key in _CONFIG_KEYS if values.get(key) is not None}
    if name == "tokenizer_config.json":  # A token that is given as an object needs its "__type".
        for value in values.values():
            for token in value if isinstance(value, list) else [value]:
                if isinstance(token, dict) and "content" in token:
                    token.setdefault("__type", "AddedToken")
    return values

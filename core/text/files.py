"""A checkpoint's tokenizer files, and plain copies of them for transformers to read."""

import json
from pathlib import Path
from typing import Any

from core.checkpoint.files import parse_object, read_text, read_whole
from core.checkpoint.repository import Repository

_OTHER_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
"""What transformers builds a tokenizer from when there is no tokenizer.json."""

_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = (
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)

_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
"""All that a tokenizer takes from config.json."""


def find_files(repository: Repository) -> dict[str, Path]:
    """By name. None at all without a vocabulary, for which transformers would invent one."""

    def find(*names: str) -> dict[str, Path]:
        return {name: path for name in names if (path := repository.find(name))}

    if not (vocabulary := find("tokenizer.json")):
        if not (vocabulary := find(*_OTHER_VOCABULARIES)):
            return {}
        vocabulary |= find("merges.txt")
    return vocabulary | find(*_SETTINGS, *_TEMPLATES)


def copy_files(files: dict[str, Path], folder: Path) -> None:
    """Text becomes plain UTF-8, since transformers fails on a BOM or prints it."""
    for name, path in files.items():
        content = read_whole(path) if name.endswith(".model") else read_text(path).encode()
        if name in _SETTINGS:  # here the error can name the file
            content = json.dumps(_accepted(name, parse_object(content, str(path), False))).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _accepted(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Without what transformers refuses although it changes no id."""
    if name == "config.json":  # it would validate the model's sizes, and refuse 128.0 for 128
        return {key: values[key] for key in _CONFIG_KEYS if values.get(key) is not None}
    if name == "tokenizer_config.json":  # a token that is an object must say so
        tokens = (v for key, v in values.items() if key.endswith("_token") and isinstance(v, dict))
        for token in tokens:
            token.setdefault("__type", "AddedToken")
    return values

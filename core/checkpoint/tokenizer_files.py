"""Which files hold a checkpoint's tokenizer and chat templates, by transformers' rules."""

import re
from pathlib import Path

from core.checkpoint.repository import Repository

SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

_TEMPLATES = (
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_OTHER_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
"""What transformers builds a tokenizer from when there is no tokenizer.json."""

_VERSIONED = re.compile(r"tokenizer\.[\d.]+\.json")


def find_tokenizer_files(repository: Repository) -> dict[str, Path]:
    """Return the tokenizer's files by name.

    If there is no vocabulary, none are returned, because transformers would invent one.
    """

    def find(*names: str) -> dict[str, Path]:
        return {name: path for name in names if (path := repository.find(name))}

    if not (vocabulary := find("tokenizer.json")):
        if not (vocabulary := find(*_OTHER_VOCABULARIES)):
            return {}
        vocabulary |= find("merges.txt")
    listed = (repository.read_json("tokenizer_config.json") or {}).get("fast_tokenizer_files")
    return vocabulary | find(*SETTINGS, *_TEMPLATES, *_VERSIONED.findall(str(listed)))

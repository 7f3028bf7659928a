"""Real chat templates, from the trl wheel that `make test` installs, and tokenizers for them."""

import re
import sys
from pathlib import Path

import pytest
import tokenizers

from support.tokenizers import byte_level, write_files

FOLDER = Path(sys.prefix, "templates/trl/chat_templates")
needs_templates = pytest.mark.skipif(not FOLDER.is_dir(), reason="`make test-tools` fetches them")

END = "<|im_end|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def write_chat_tokenizer(folder, text, tags="added"):
    """The tags are "added" tokens as in Qwen's vocabulary, "special" ones, or plain "text"."""
    codec = byte_level(dict.fromkeys([END, "<s>", *re.findall(r"<\|\w+\|>", text)]))
    if tags == "special":
        codec.add_special_tokens(TAGS)
    elif tags == "added":
        codec.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in TAGS])
    return write_files(folder, codec, eos_token=END, bos_token="<s>", chat_template=text)

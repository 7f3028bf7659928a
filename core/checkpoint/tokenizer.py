"""Between text and tokens: the tokenizer, the chat template and the tokens that stop a reply."""

import codecs
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from core.checkpoint.config import Config
from core.checkpoint.files import read_whole
from core.checkpoint.repository import Repository
from core.errors import ArchfitError, summarize

_LOOK_BACK = 4


class Tokenizer:
    """Works without a tokenizer.json too, as far as it can: no encoding, and empty text."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._settings = repository.read_json("tokenizer_config.json") or {}
        self._codec: Any = None
        if path := repository.find("tokenizer.json"):
            content = read_whole(path).removeprefix(codecs.BOM_UTF8)
            try:
                self._codec = tokenizers.Tokenizer.from_buffer(content)
            except Exception as error:  # the library raises nothing narrower
                raise ArchfitError(f"{path} is not a tokenizer: {error}") from error
            # A file saved during training can still carry these.
            self._codec.no_truncation()
            self._codec.no_padding()
        self.stop_tokens = frozenset(self._configured_stops() + self._own_stops())

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        if self._codec is None:
            raise self._repository.lacks("tokenizer.json, so prompts must be token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArchfitError(f"the prompt is not valid Unicode: {error}") from error
        return list(self._codec.encode(text, add_special_tokens=special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return "" if self._codec is None else str(self._codec.decode(tokens))

    @property
    def has_chat_template(self) -> bool:
        return bool(
            self._settings.get("chat_template") or self._repository.find("chat_template.jinja")
        )

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """A conversation, up to where the assistant's reply begins."""
        name = self._repository.name
        if not self.has_chat_template:
            raise ArchfitError(f"{name} has no chat template; pass text or token ids")
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
            raise ArchfitError("every chat message needs a role and a content")
        try:
            text = self._templater.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise ArchfitError(f"the chat template of {name} failed: {summarize(error)}") from error
        return self.encode(text, special_tokens=False)  # the template writes its own

    @cached_property
    def _templater(self) -> Any:
        if template := self._repository.find("chat_template.jinja"):
            read_whole(template)  # a Git LFS pointer or a web page would pass for a template

        from transformers import PreTrainedTokenizerFast  # takes seconds, and only chats need it

        folder = self._repository.folder
        return PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)

    def _configured_stops(self) -> list[int]:
        stops = Config.read(self._repository).items("eos_token_id", int)
        for name in ("config.json", "generation_config.json"):
            values = self._repository.read_json(name) or {}
            stops += Config(values, f"the {name} of {self._repository.name}").items(
                "eos_token_id", int
            )
        return stops

    def _own_stops(self) -> list[int]:
        if self._codec is None:
            return []
        token = self._settings.get("eos_token") or (
            self._repository.read_json("special_tokens_map.json") or {}
        ).get("eos_token")
        text = token.get("content") if isinstance(token, dict) else token
        index = self._codec.token_to_id(text) if isinstance(text, str) else None
        return [] if index is None else [index]


class TextStream:
    """The text that tokens add to a prompt, in pieces that never end inside a character.

    A token's text depends on those before it (a leading space, the rest of a character), so each
    piece is decoded behind the previous one, which is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._shown, self._held = list(prompt[-_LOOK_BACK:]), list[int]()

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._held += tokens
        before, after = self._decode(self._shown), self._decode(self._shown + self._held)
        piece = after[len(before) :] if after.startswith(before) else self._decode(self._held)
        if not last and (not piece or piece.endswith("\N{REPLACEMENT CHARACTER}")):
            return ""
        self._shown, self._held = self._held, []
        return piece

"""Between text and tokens: the tokenizer, the chat template and the tokens that stop a reply."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from core.checkpoint.config import Config
from core.checkpoint.files import read_text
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
            content = read_text(path)
            try:
                self._codec = tokenizers.Tokenizer.from_str(content)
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
        template, tokens = self._template, self._named_tokens
        from transformers import PreTrainedTokenizerFast  # takes seconds, and only chats need it

        try:
            # It only renders. Its own reading of the folder would fail on a BOM, or print it.
            blank = tokenizers.Tokenizer(tokenizers.models.BPE())
            templater = PreTrainedTokenizerFast(tokenizer_object=blank, chat_template=template)
            text: Any = templater.apply_chat_template(
                list(map(dict, messages)), tokenize=False, add_generation_prompt=True, **tokens
            )
        except Exception as error:  # a template may raise anything
            raise ArchfitError(f"the chat template of {name} failed: {summarize(error)}") from error
        return self.encode(text, special_tokens=False)  # the template writes its own

    @cached_property
    def _template(self) -> Any:
        path = self._repository.find("chat_template.jinja")
        return read_text(path) if path else self._settings["chat_template"]

    @cached_property
    def _named_tokens(self) -> dict[str, Any]:
        """Such as `bos_token`, which a template may use, from where transformers takes them."""
        values = dict(self._settings)
        if "added_tokens_decoder" not in values:
            values |= self._repository.read_json("special_tokens_map.json") or {}
        if isinstance(extra := values.get("extra_special_tokens"), dict):
            values |= extra
        texts = {key: _text_of(token) for key, token in values.items() if key.endswith("_token")}
        return {key: text for key, text in texts.items() if text is not None}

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
        try:
            index = self._codec.token_to_id(text) if (text := _text_of(token)) else None
        except UnicodeEncodeError as error:
            name = self._repository.name
            raise ArchfitError(f"the eos_token of {name} is not valid Unicode: {error}") from error
        return [] if index is None else [index]


def _text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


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

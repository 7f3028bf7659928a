"""`LLM`: prompts in, completions out."""

import atexit
import contextlib
import inspect
import os
import secrets
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self

import attrs
from torch import Tensor

from core.checkpoint.hub import retry_after_squash
from core.engine.loading import load_engine
from core.engine.pool import Sequence
from core.engine.prompts import Prompt, PromptReader, as_list, only_one
from core.engine.sampling import Sampling
from core.errors import ArchfitError, require_count
from core.ranks import Ranks, needs_process_group
from core.selection.select import select_backends
from core.text.conversation import Tools
from core.text.detokenizer import Detokenizer
from core.text.tokenizer import Tokenizer

_STREAM_PREEMPT_AFTER = 2.0
"""Seconds that another thread's stream must sit unread before a new stream may preempt it.

Without the delay, two streams that do not fit together would preempt each other, and recompute
their prompts for every token.
"""

_PER_RANK_ARGUMENTS = ("device", "memory_limit")


@attrs.frozen
class Completion:
    """What was generated after a prompt or, from `LLM.stream`, one token of it."""

    text: str
    """The text, without special tokens. It is empty if the checkpoint has no tokenizer."""

    token_ids: list[int]
    """The generated ids, including the stop token."""

    finish_reason: str | None
    """"stop" or "length"; None in every piece of a stream but its last."""


class LLM:
    """A checkpoint running on the backends that `select_backends(model, **keywords)` chooses.

    With `tensor_parallel`, it is one rank's part: every rank makes the same calls, and gets the
    same results.
    """

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        size = require_count("tensor_parallel", keywords.get("tensor_parallel", 1))
        if "tensor_parallel" not in keywords or not needs_process_group(size):
            retry_after_squash(self._load)(model, keywords)
            return
        ranks = Ranks(size, keywords.get("device"))
        with ranks.closing_on_error():
            ranks.require_same("LLM()", _common_arguments(model, keywords))
            self._load(model, keywords | {"device": ranks.device, "tensor_parallel": ranks})
        atexit.register(self.close)  # NCCL cannot shut down while CUDA graphs still use it.

    def _load(self, model: str | os.PathLike[str], keywords: dict[str, Any]) -> None:
        self.selection = select_backends(model, **keywords)
        if self.selection.model is None:
            raise ArchfitError("an LLM needs a model: a folder or a hub id")
        self._model = self.selection.model
        with contextlib.ExitStack() as on_failure:
            self._tokenizer = Tokenizer(self._model.repository)
            on_failure.callback(self._tokenizer.close)
            self._engine = load_engine(self.selection, self._model)
            on_failure.callback(self._engine.close)
            self._tokenizer.wait()
            on_failure.pop_all()

    @property
    def has_chat_template(self) -> bool:
        """Whether chat messages can be a prompt."""
        return self._tokenizer.has_chat_template

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """A completion for each prompt, in order. Nothing runs unless every prompt is valid."""
        with self._engine.checking_arguments("generate") as must_match:
            sampling = self._sampling(temperature, top_k, top_p, ignore_eos)
            reader = PromptReader(self._tokenizer, self._model, tools, template_args)
            sequences = [
                self._sequence(reader, prompt, max_new_tokens, seed, f"prompt {index}")
                for index, prompt in enumerate(as_list(prompts))
            ]
            must_match["prompts"] = [sequence.tokens for sequence in sequences]
            must_match |= _settings(sampling, max_new_tokens, seed)
            steps = self._engine.generate(sequences, sampling)
        starts = [len(sequence.tokens) for sequence in sequences]
        with self._engine.lock, contextlib.closing(steps):
            for _ in steps:
                pass
        return [
            _completion(sequence, start, self._tokenizer.detokenizer(sequence.tokens[:start]))
            for sequence, start in zip(sequences, starts, strict=True)
        ]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Generator[Completion]:
        """One prompt's completion, token by token. It may be left unfinished at any point."""
        with self._engine.checking_arguments("stream") as must_match:
            sampling = self._sampling(temperature, top_k, top_p, ignore_eos)
            reader = PromptReader(self._tokenizer, self._model, tools, template_args)
            sequence = self._sequence(reader, only_one(prompt), max_new_tokens, seed, "the prompt")
            must_match["prompt"] = sequence.tokens
            must_match |= _settings(sampling, max_new_tokens, seed)
            steps = self._engine.generate([sequence], sampling, _STREAM_PREEMPT_AFTER)

        # An inner generator, so that bad input is refused at the call and not at the first token.
        def pieces() -> Generator[Completion]:
            text, shown = self._tokenizer.detokenizer(sequence.tokens), len(sequence.tokens)
            with contextlib.closing(steps):
                for _ in steps:
                    if len(sequence.tokens) > shown:
                        yield _completion(sequence, shown, text)
                        shown += 1

        return pieces()

    def logits(
        self,
        prompt: Prompt,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """The logits after each of the prompt's tokens: float32 [tokens, vocabulary] on the CPU."""
        with self._engine.checking_arguments("logits") as must_match:
            reader = PromptReader(self._tokenizer, self._model, tools, template_args)
            tokens = reader.tokens(only_one(prompt), 0, "the prompt")
            must_match["prompt"] = tokens
        return self._engine.logits(tokens)

    def close(self) -> None:
        """Give the weights' and the caches' memory back, on the host too."""
        try:
            self._engine.close()
        finally:
            self._tokenizer.close()
            if self.selection.ranks:
                atexit.unregister(self.close)
                self.selection.ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sampling(
        self, temperature: float, top_k: int | None, top_p: float, ignore_eos: bool
    ) -> Sampling:
        stops = frozenset() if ignore_eos else self._tokenizer.stop_tokens
        return Sampling(temperature=temperature, top_k=top_k or 0, top_p=top_p, stop_tokens=stops)

    def _sequence(
        self, reader: PromptReader, prompt: Prompt, new_tokens: int, seed: int | None, name: str
    ) -> Sequence:
        new_tokens = require_count("max_new_tokens", new_tokens)
        seed = secrets.randbits(64) if seed is None else require_count("seed", seed, least=0)
        tokens = reader.tokens(prompt, 1, name)
        limit = min(len(tokens) + new_tokens, self._model.max_context)
        return Sequence(tokens, limit, seed)


def _common_arguments(model: object, keywords: dict[str, Any]) -> dict[str, object]:
    """Return the arguments that must be the same on every rank."""
    call = inspect.signature(select_backends).bind(str(model), **keywords)
    call.apply_defaults()
    return {
        key: _plain(value)
        for key, value in call.arguments.items()
        if key not in _PER_RANK_ARGUMENTS
    }


def _plain(value: object) -> object:
    """Turn mappings into dicts, since not every kind of mapping can be sent to another rank."""
    return {k: _plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def _settings(sampling: Sampling, max_new_tokens: int, seed: int | None) -> dict[str, object]:
    return {**attrs.asdict(sampling, recurse=False), "max_new_tokens": max_new_tokens, "seed": seed}


def _completion(sequence: Sequence, start: int, text: Detokenizer) -> Completion:
    """Make a completion of the sequence's tokens from `start` on."""
    tokens, reason = sequence.tokens[start:], sequence.finish_reason
    text_tokens = tokens[:-1] if reason == "stop" else tokens
    return Completion(text.add(text_tokens, last=reason is not None), tokens, reason)

"""A checkpoint's tokenizer, which is transformers' own, and the tokens that stop a reply."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from core.checkpoint.config import Config
from core.checkpoint.repository import Repository
from core.errors import CLOSED, ArchfitError, summarize
from core.text.chat import Conversation
from core.text.detokenizer import Detokenizer
from core.text.files import plain_copies
from core.text.process import WorkerError, WorkerProcess, WorkerTimeout
from core.text.worker import Spellings, TokenizerInfo

TEMPLATE_SECONDS = 5.0
"""Real templates take well under a second for the longest conversation that is admitted."""

GRAMMAR_SECONDS = 5.0
"""Ordinary schemas compile in milliseconds, and one with 3,000 properties in under a second."""


class Tokenizer:
    """A tokenizer that loads in the background. Call `wait` before any other use.

    Without tokenizer files it works as far as it can: no encoding, and empty text.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.stop_tokens = _configured_stops(repository)
        self.suppressed_tokens = _configured_suppressions(repository)
        self._info = TokenizerInfo(tokens={}, decoder=None, eos=None, has_chat_template=False)
        self._files = plain_copies(repository)
        self._lock, self._is_closed = threading.Lock(), False
        with self._reporting_errors("the tokenizer"):
            self._worker = WorkerProcess(self._files) if self._files else None

    def wait(self) -> None:
        if self._worker:
            with self._reporting_errors("the tokenizer"):
                self._info = self._worker.info()
            if self._info.eos is not None:
                self.stop_tokens |= {self._info.eos}

    @property
    def has_chat_template(self) -> bool:
        return self._info.has_chat_template

    def require_vocabulary(self, consequence: str) -> None:
        if self._worker is None:
            raise self._repository.lacks(f"tokenizer.json or other vocabulary, {consequence}")

    def encode(self, text: str) -> list[int]:
        with self._reporting_errors("the tokenizer"):
            return list(self._call("encode", text))

    def encode_chat(self, conversation: Conversation, limit: int) -> list[int]:
        """Encode a chat up to the assistant's reply. `limit` bounds the rendered characters."""
        if not self.has_chat_template:
            raise self._repository.lacks(
                "chat template; pass text or token ids"
                if self._worker
                else "tokenizer.json and no chat template, so prompts must be token ids"
            )
        with self._reporting_errors("the chat template"):
            return list(self._call("encode_chat", conversation, limit, TEMPLATE_SECONDS))

    def detokenizer(self, prompt: Sequence[int]) -> Detokenizer:
        """Return a detokenizer.

        It runs in this process, except for the few tokenizers in Python.
        """
        decoder = self._info.decoder
        return Detokenizer(self._info.tokens, decoder.decode if decoder else self._join, prompt)

    def spellings(self) -> Spellings:
        """Fetch the bytes of every token. The caller keeps them, as this takes a while."""
        self.require_vocabulary("which structured output needs")
        with self._reporting_errors("the tokenizer"):
            return Spellings(*self._call("spellings"))

    def survives(self, grammar: str) -> bool:
        """Whether llguidance gets through a grammar, valid or not, in the tokenizer's process.

        A long chain of references overflows its stack, and some regexes keep it busy for minutes.
        """
        with self._reporting_errors("the tokenizer"):
            try:
                self._call("try_grammar", grammar, GRAMMAR_SECONDS)
            except WorkerError:
                return False
        return True

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._worker:
                self._worker.close()

    def _join(self, tokens: list[str]) -> str:
        with self._reporting_errors("the tokenizer"):
            return str(self._call("join", tokens))

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            if self._is_closed:
                raise ArchfitError(CLOSED)
            self.require_vocabulary("so prompts must be token ids")
            assert self._worker is not None
            if not self._worker.is_running:  # after a timeout, an interrupt or a crash
                self._worker = WorkerProcess(self._files)
                self._worker.info()
            return self._worker.call(method, *arguments)

    @contextlib.contextmanager
    def _reporting_errors(self, part: str) -> Iterator[None]:
        subject = f"{part} of {self._repository.name}"
        try:
            yield
        except WorkerTimeout:
            raise ArchfitError(f"{subject} did not finish in {TEMPLATE_SECONDS:g} s") from None
        except WorkerError as error:
            raise ArchfitError(f"{subject} failed: {error}") from None
        except RecursionError:
            raise ArchfitError("the conversation is nested too deeply") from None
        except OSError as error:  # no room for the copies, or no process to be had
            raise ArchfitError(f"{subject} could not be started: {summarize(error)}") from error


def _configured_stops(repository: Repository) -> frozenset[int]:
    files = (Config.of_file(repository, name) for name in ("config.json", "generation_config.json"))
    configs = [Config.read(repository), *filter(None, files)]
    return frozenset(stop for config in configs for stop in config.items("eos_token_id", int))


def _configured_suppressions(repository: Repository) -> frozenset[int]:
    config = Config.of_file(repository, "generation_config.json")
    return frozenset(config.items("suppress_tokens", int) if config else ())

"""A checkpoint's tokenizer, which is transformers' own, and the tokens that stop a reply."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from core.checkpoint.config import Config
from core.checkpoint.repository import Repository
from core.errors import CLOSED, ArchfitError, summarize
from core.text.chat import Conversation
from core.text.files import plain_copies
from core.text.process import WorkerError, WorkerProcess, WorkerTimeout
from core.text.token_table import TokenTable
from core.text.worker import TokenizerInfo

TEMPLATE_SECONDS = 5.0
"""Real templates take well under a second for the longest conversation that is admitted."""


class Tokenizer(TokenTable):
    """A tokenizer that loads in the background. Call `wait` before any other use.

    Without tokenizer files it works as far as it can: no encoding, and empty text.
    """

    def __init__(self, repository: Repository) -> None:
        super().__init__(TokenizerInfo({}, decoder=None, eos=None, added={}, chat_template=""))
        self._repository = repository
        self.stop_tokens = _configured_stops(repository)
        self.suppressed_tokens = _configured_suppressions(repository)
        self._files = plain_copies(repository)
        self._lock, self._is_closed = threading.Lock(), False
        with self._reporting_errors("the tokenizer"):
            self._worker = WorkerProcess(self._files) if self._files else None

    def wait(self) -> None:
        if self._worker:
            with self._reporting_errors("the tokenizer"):
                self.info = self._worker.info()
            if self.info.eos is not None:
                self.stop_tokens |= {self.info.eos}
            added, markup = self.info.added.items(), self.markup
            self.stop_tokens |= {i for i, name in added if name in markup.ends}
            self.stop_tokens -= {i for i, name in added if name in markup.outer_tags}

    @property
    def chat_template(self) -> str:
        """Its source, or "" if there is none."""
        return self.info.chat_template

    @functools.cached_property
    def markers(self) -> frozenset[int]:
        """The tokens that could mark a turn."""
        return frozenset(
            i
            for i, name in self.info.added.items()
            if (i in self.special_tokens or name.startswith("<"))
            and name not in self.markup.inner_tags
        )

    def require_vocabulary(self, consequence: str) -> None:
        if self._worker is None:
            raise self._repository.lacks(f"tokenizer.json or other vocabulary, {consequence}")

    def encode(self, text: str) -> list[int]:
        with self._reporting_errors("the tokenizer"):
            return list(self._call("encode", text))

    def encode_chat(self, conversation: Conversation, limit: int) -> list[int]:
        """Encode a chat up to the assistant's reply. `limit` bounds the rendered characters."""
        if not self.chat_template:
            raise self._repository.lacks(
                "chat template; pass text or token ids"
                if self._worker
                else "tokenizer.json and no chat template, so prompts must be token ids"
            )
        with self._reporting_errors("the chat template"):
            return list(self._call("encode_chat", conversation, limit, TEMPLATE_SECONDS))

    def try_render(self, conversation: Conversation) -> str | None:
        """Return the template's text for a chat, or None if it refuses or there is none."""
        if not self.chat_template:
            return None
        with self._reporting_errors("the chat template"):
            text: str | None = self._call("try_render", conversation, TEMPLATE_SECONDS)
        return text

    def decode(self, ids: list[int]) -> str:
        """Return the text of the ids, special tokens included."""
        self.require_vocabulary("so token ids have no text")
        with self._reporting_errors("the tokenizer"):
            return str(self._call("decode", ids))

    def join_in_worker(self, tokens: list[str]) -> str:
        with self._reporting_errors("the tokenizer"):
            return str(self._call("join", tokens))

    def spellings(self) -> dict[int, bytes]:
        """Fetch the bytes of all but the special tokens. It takes a while."""
        self.require_vocabulary("which structured output needs")
        with self._reporting_errors("the tokenizer"):
            return dict(self._call("spellings"))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._worker:
                self._worker.close()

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

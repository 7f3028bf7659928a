"""`RemoteLLM`: the calls of an LLM that a server needs, from another process."""

import socket
from collections.abc import Iterable
from typing import Any, Self, Unpack

from core.engine.job import Job
from core.engine.prompts import Prompt, checked_ids
from core.engine.remote.link import Link
from core.engine.sampling_params import Keywords
from core.text.token_table import TokenTable


class RemoteLLM:
    """The LLM that hosts the other end of a `socket.socketpair()`. Its calls are `LLM`'s.

    Only tokens cross the socket. Their text is decoded and parsed here.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._link = Link(connection)
        self._table, self._greeting = _RemoteTable(self._link), self._link.greeting
        self.max_context = self._greeting.max_context
        self.sampling_defaults = self._greeting.sampling_defaults

    @property
    def is_connected(self) -> bool:
        return self._link.end is None

    def submit(
        self, prompt: Prompt, max_new_tokens: int = 128, **keywords: Unpack[Keywords]
    ) -> Job:
        feed = self._link.call("submit", prompt, max_new_tokens, keywords)
        return Job(feed, self._link, self._table, self._greeting.syntax, owner=self)

    def tokenize(self, prompt: Prompt, **keywords: Any) -> list[int]:
        return list(self._link.call("tokenize", prompt, **keywords))

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return str(self._link.call("detokenize", token_ids))

    def token_bytes(self, token_id: int) -> bytes:
        (token,) = checked_ids([token_id], self._greeting.vocabulary, "the call")
        return self._table.token_bytes(token)

    def check_health(self) -> None:
        self._link.call("check_health")

    def stats(self) -> dict[str, int]:
        return dict(self._link.call("stats"))

    def close(self) -> None:
        """Hang up. Unfinished jobs fail here, and the LLM cancels them."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _RemoteTable(TokenTable):
    def __init__(self, link: Link) -> None:
        super().__init__(link.greeting.tokenizer)
        self._link = link

    def join_in_worker(self, tokens: list[str]) -> str:
        return str(self._link.call("join_in_worker", tokens))

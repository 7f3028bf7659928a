"""What all protocols share: from a query to running replies, through the public calls of an LLM."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

import attrs
from fastapi import Depends, Request

import core
from core.server import limits
from core.server.choices import Choice
from core.server.errors import OVERFLOW, ApiError
from core.server.metrics import Metrics
from core.server.pacer import Pacer

_Result = TypeVar("_Result")
_CHARACTERS_PER_TOKEN = 4


@attrs.frozen(kw_only=True)
class Query:
    """A request, in the terms of `LLM.submit`."""

    prompts: list[Any]
    n: int = 1
    """The number of replies to each prompt."""

    max_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_calls: bool = True
    template_args: Mapping[str, Any] | None = None
    """None if the prompts are no chats."""

    keywords: Mapping[str, Any] = attrs.field(factory=dict)
    """The others. A None leaves the server's default."""


def default_sampling(llm: core.LLM | core.RemoteLLM) -> dict[str, Any]:
    return {"temperature": 1.0} | llm.sampling_defaults


class Service:
    def __init__(self, llm: core.RemoteLLM, name: str, template_args: Mapping[str, Any]) -> None:
        self.llm, self.name, self.template_args = llm, name, template_args
        self.started = int(time.time())
        self.metrics, self.pacer = Metrics(llm, name), Pacer()
        self.sampling = default_sampling(llm)
        self.queued_replies = limits.Quota(limits.QUEUED_REPLIES, "replies")
        self.queued_tokens = limits.Quota(limits.QUEUED_TOKENS, "prompt tokens")
        self.jobs: set[core.Job] = set()

    def require_healthy(self) -> None:
        try:
            self.llm.check_health()
        except core.ArchfitError as error:
            raise ApiError(f"the engine has ended: {error}", 503) from None

    def cancel_all(self) -> None:
        for job in self.jobs.copy():
            job.cancel()


@attrs.frozen
class Exchange:
    """One request's use of the service. All that it holds is let go when `cleanup` runs."""

    service: Service
    cleanup: contextlib.ExitStack
    arrived: float = attrs.field(factory=time.monotonic)
    _has_ended: threading.Event = attrs.field(factory=threading.Event)

    async def call(self, function: Callable[[], _Result]) -> _Result:
        """Call the LLM in a thread, since tokenizing and compiling a grammar take a while."""
        return await asyncio.to_thread(self._checking_input, function)

    async def tokenize(self, query: Query) -> list[list[int]]:
        return await self.call(lambda: self._tokenize(query))

    async def start(self, query: Query) -> list[Choice]:
        """Start `n` replies to each prompt in turn. Bad input is refused before this returns."""
        self.service.queued_replies.take(len(query.prompts) * query.n, self.cleanup)
        held = contextlib.ExitStack()

        def let_go(starting: asyncio.Future[list[Choice]]) -> None:
            starting.exception()  # It has been reported, or nobody is left to hear it.
            held.close()

        # A thread cannot be interrupted, so if the client leaves now, its jobs end once they exist.
        starting = asyncio.ensure_future(self.call(lambda: self._start(query, held)))
        self.cleanup.callback(starting.add_done_callback, let_go)
        self.cleanup.callback(self._has_ended.set)
        return await asyncio.shield(starting)

    def _tokenize(self, query: Query) -> list[list[int]]:
        defaults, own = self.service.template_args, query.template_args
        tokenize = functools.partial(
            self.service.llm.tokenize,
            tools=None if query.tool_choice == "none" else query.tools,
            template_args=None if own is None else {**defaults, **own},
        )
        return list(map(tokenize, self._while_wanted(query.prompts)))

    def _start(self, query: Query, held: contextlib.ExitStack) -> list[Choice]:
        service, prompts = self.service, self._tokenize(query)
        if (longest := max(map(len, prompts))) >= service.llm.max_context:
            most = service.llm.max_context - 1  # Claude Code reads the numbers from these words.
            raise ApiError(f"prompt is too long: {longest} tokens > {most} maximum", code=OVERFLOW)
        prompts = [prompt for prompt in prompts for _ in range(query.n)]
        size = sum(map(len, prompts)) * _weight(query.keywords.get("prompt_logprobs"))
        if size > limits.MAX_LOGPROBS and query.keywords.get("prompt_logprobs") is not None:
            raise ApiError(
                f"the prompts have more logprobs than the limit of {limits.MAX_LOGPROBS:,}"
            )
        # Every reply has its own copy of the tools and the options, such as stop strings.
        size += len(prompts) * len(repr((query.tools, query.keywords))) // _CHARACTERS_PER_TOKEN
        service.queued_tokens.take(size, held)
        choices = []
        for index, prompt in enumerate(self._while_wanted(prompts)):
            job = self._submit(query, prompt, sample=index % query.n)
            choice = Choice(
                index,
                prompt,
                job,
                service.metrics,
                service.pacer,
                self.arrived,
                query.parallel_calls,
            )
            choices.append(held.enter_context(contextlib.closing(choice)))
            service.jobs.add(job)
            held.callback(service.jobs.discard, job)
        return choices

    def _while_wanted(self, prompts: list[_Result]) -> Iterator[_Result]:
        for prompt in prompts:
            if self._has_ended.is_set():
                raise ApiError("the client has left")
            yield prompt

    def _submit(self, query: Query, prompt: list[int], sample: int) -> core.Job:
        llm = self.service.llm
        given = {key: value for key, value in query.keywords.items() if value is not None}
        keywords: dict[str, Any] = self.service.sampling | given
        if "seed" in keywords:  # With one seed, a prompt's replies would all be equal.
            keywords["seed"] = (keywords["seed"] + sample) % 2**64
        most = llm.max_context if query.max_tokens is None else query.max_tokens
        if "logprobs" in keywords:
            each_step = len(query.prompts) * query.n * _weight(keywords["logprobs"])
            most = max(1, min(most, limits.MAX_LOGPROBS // each_step))
        return llm.submit(
            prompt, most, tools=query.tools, tool_choice=query.tool_choice, **keywords
        )

    def _checking_input(self, function: Callable[[], _Result]) -> _Result:
        try:
            return function()
        except core.PromptTooLong as error:
            raise ApiError(f"prompt is too long: {error}", code=OVERFLOW) from None
        except core.ArchfitError as error:
            self.service.require_healthy()
            raise ApiError(str(error)) from None


def _weight(likeliest: int | None) -> int:
    """How many entries a token takes up with its logprobs. `LLM.submit` refuses a bad count."""
    return 1 + min(max(likeliest or 0, 0), 20)


async def _exchange(request: Request) -> Exchange:
    return Exchange(request.app.state.service, request.state.cleanup)


ThisExchange = Annotated[Exchange, Depends(_exchange)]

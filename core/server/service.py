"""What all protocols share: from a query to running replies, through the public calls of an LLM."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import attrs
from fastapi import Depends, Request

import core
from core.server import limits
from core.server.choices import Choice
from core.server.errors import OVERFLOW, ApiError
from core.server.metrics import Metrics

_Result = TypeVar("_Result")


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


class Service:
    def __init__(self, llm: core.LLM, name: str, template_args: Mapping[str, Any]) -> None:
        self.llm, self.name, self.template_args = llm, name, template_args
        self.started = int(time.time())
        self.metrics = Metrics(llm, name)
        self.sampling = {"temperature": 1.0} | llm.sampling_defaults
        self.queued_replies = limits.Quota(limits.QUEUED_REPLIES, "replies")
        self.queued_tokens = limits.Quota(limits.QUEUED_TOKENS, "prompt tokens")
        self.jobs: set[core.Job] = set()

    def require_healthy(self) -> None:
        try:
            self.llm.check_health()
        except core.ArchfitError as error:
            raise ApiError(f"the engine has ended: {error}", 503) from None

    def cancel_all(self) -> None:
        for job in self.jobs:
            job.cancel()


@attrs.frozen
class Exchange:
    """One request's use of the service. All that it holds is let go when `cleanup` runs."""

    service: Service
    cleanup: contextlib.ExitStack
    arrived: float = attrs.field(factory=time.monotonic)

    async def call(self, function: Callable[[], _Result], replies: int = 1) -> _Result:
        """Call the LLM in a thread, since tokenizing and compiling a grammar take a while."""
        self.service.queued_replies.take(replies, self.cleanup)
        return await asyncio.to_thread(self._checking_input, function)

    async def tokenize(self, query: Query) -> list[list[int]]:
        defaults, own = self.service.template_args, query.template_args
        tokenize = functools.partial(
            self.service.llm.tokenize,
            tools=None if query.tool_choice == "none" else query.tools,
            template_args=None if own is None else {**defaults, **own},
        )
        replies = len(query.prompts) * query.n
        return await self.call(lambda: list(map(tokenize, query.prompts)), replies)

    async def start(self, query: Query) -> list[Choice]:
        """Start `n` replies to each prompt in turn. Bad input is refused before this returns."""
        service, prompts = self.service, await self.tokenize(query)
        if (longest := max(map(len, prompts))) >= service.llm.max_context:
            most = service.llm.max_context - 1  # Claude Code reads the numbers from these words.
            raise ApiError(f"prompt is too long: {longest} tokens > {most} maximum", code=OVERFLOW)
        prompts = [prompt for prompt in prompts for _ in range(query.n)]
        service.queued_tokens.take(sum(map(len, prompts)), self.cleanup)

        choices: list[Choice] = []

        def submit() -> None:
            for index, prompt in enumerate(prompts):
                job = self._submit(query, prompt, index % query.n)
                single = not query.parallel_calls
                choices.append(Choice(index, prompt, job, service.metrics, self.arrived, single))

        def close(submitted: asyncio.Future[None]) -> None:
            submitted.exception()  # It has been reported, or nobody is left to hear it.
            for choice in choices:
                choice.close()
                service.jobs.discard(choice.job)

        # A thread cannot be interrupted, so if the client leaves now, its jobs end once they exist.
        submitted = asyncio.ensure_future(self.call(submit, replies=0))
        self.cleanup.callback(submitted.add_done_callback, close)
        await asyncio.shield(submitted)
        service.jobs.update(choice.job for choice in choices)
        return choices

    def _submit(self, query: Query, prompt: list[int], sample: int) -> core.Job:
        llm = self.service.llm
        given = {key: value for key, value in query.keywords.items() if value is not None}
        keywords: dict[str, Any] = self.service.sampling | given
        if "seed" in keywords:  # With one seed, a prompt's replies would all be equal.
            keywords["seed"] = (keywords["seed"] + sample) % 2**64
        most = llm.max_context if query.max_tokens is None else query.max_tokens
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


async def _exchange(request: Request) -> Exchange:
    return Exchange(request.app.state.service, request.state.cleanup)


ThisExchange = Annotated[Exchange, Depends(_exchange)]

"""OpenAI's /v1/completions, which evaluation harnesses and load generators use."""

import asyncio
import codecs
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Annotated, Any, ClassVar

import attrs
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

import core
from core.server.choices import Choice, interleaved
from core.server.errors import ApiError, unsupported
from core.server.limits import MAX_PROMPTS
from core.server.protocols import openai
from core.server.protocols.body import Object
from core.server.service import Query, ThisExchange
from core.server.wire import Json

router = APIRouter()


class CompletionRequest(openai.CompletionFields):
    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **openai.CompletionFields.unsupported_fields,
        "add_special_tokens": True,
        "suffix": "",
    }

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    """With 0, which goes with `echo`, one token is generated and left out."""

    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None

    def prompts(self) -> list[Any]:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if isinstance(prompts, list) and len(prompts) > MAX_PROMPTS:
            raise ApiError(
                f"there are more prompts than the limit of {MAX_PROMPTS}", param="prompt"
            )
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise ApiError("prompt must be text or token ids, or a list of either", param="prompt")
        return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


@router.post("/v1/completions")
async def create(body: CompletionRequest, exchange: ThisExchange) -> Response:
    if body.best_of not in (None, 1, body.n):
        raise unsupported("a best_of other than n", "best_of")
    llm, prompts = exchange.service.llm, body.prompts()
    logprobs = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    query = Query(
        prompts=prompts,
        n=body.n,
        max_tokens=max(1, body.max_tokens),
        keywords=body.keywords() | logprobs,
    )
    choices, echoes = await exchange.start(query), [""] * len(prompts)
    if body.echo:
        texts = (each if isinstance(each, str) else llm.detokenize(each) for each in prompts)
        echoes = await exchange.call(lambda: list(texts))
    writers = [_Writer(llm, body, choice, echoes[choice.index // body.n]) for choice in choices]

    async def entries() -> AsyncIterator[Object]:
        async for choice, piece in interleaved(choices):
            writer = writers[choice.index]
            if piece.prompt_logprobs:  # A long prompt's would hold up the other streams.
                await asyncio.to_thread(writer.add_prompt, piece.prompt_logprobs)
            writer.add(piece)
            if body.stream:
                yield writer.collect()

    head = openai.envelope("cmpl-", "text_completion", exchange.service.name)
    if body.stream:
        return openai.chunk_stream(head, entries(), choices, body, is_heavy=body.echo)
    await anext(entries(), None)
    whole = {**head, "choices": [writer.collect() for writer in writers]}
    whole["usage"] = openai.usage(choices, body.n)
    return Json(whole) if body.logprobs is None else await asyncio.to_thread(Json, whole)


@attrs.define
class _Logprobs:
    tokens: list[str] = attrs.field(factory=list)
    token_logprobs: list[float | None] = attrs.field(factory=list)
    top_logprobs: list[Callable[[], dict[str, float]] | None] = attrs.field(factory=list)
    text_offset: list[int] = attrs.field(factory=list)


class _Writer:
    """Gathers one choice's text and logprobs, which can be collected after any piece."""

    def __init__(
        self, llm: core.RemoteLLM, body: CompletionRequest, choice: Choice, echo: str
    ) -> None:
        self._llm, self._body, self._choice, self._echo = llm, body, choice, echo
        self._texts, self._logprobs, self._offset = [echo], _Logprobs(), len(echo)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def add_prompt(self, logprobs: list[dict[int, float] | None]) -> None:
        offset = 0
        for token, likeliest in zip(self._choice.prompt, logprobs, strict=True):
            text = self._add_token(token, likeliest, offset)
            # The tokenizer may have added the token, or the space that it starts with.
            shown = (t for t in (text, text.lstrip()) if self._echo.startswith(t, offset))
            offset += len(next(shown, ""))

    def add(self, piece: core.Completion) -> None:
        if self._body.max_tokens == 0:
            self._choice.tokens, self._choice.finish_reason = 0, "length"
            return
        is_formatted = self._body.response_format.type != "text"  # Reasoning would spoil the JSON.
        self._texts.append(piece.message.content if is_formatted else piece.text)
        for token, likeliest in zip(piece.token_ids, piece.logprobs or (), strict=False):
            self._offset += len(self._add_token(token, likeliest, self._offset))

    def collect(self) -> Object:
        text, self._texts, logprobs = "".join(self._texts), [], None
        if self._body.logprobs is not None:
            logprobs, self._logprobs = attrs.asdict(self._logprobs, recurse=False), _Logprobs()
        index, reason = self._choice.index, self._choice.finish_reason
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _add_token(self, token: int, likeliest: dict[int, float] | None, offset: int) -> str:
        """Return the characters that the token completes."""
        spelled, table = self._llm.token_bytes(token), self._logprobs
        table.tokens.append(openai.token_text(spelled))
        table.token_logprobs.append(
            max(likeliest[token], openai.LEAST_LOGPROB) if likeliest else None
        )
        table.top_logprobs.append(
            functools.partial(self._by_text, likeliest) if likeliest else None
        )
        table.text_offset.append(offset)
        return self._characters.decode(spelled)

    def _by_text(self, logprobs: dict[int, float]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in logprobs.items():  # Of equal texts, the likelier one stays.
            text = openai.token_text(self._llm.token_bytes(token))
            top.setdefault(text, max(logprob, openai.LEAST_LOGPROB))
        return top

"""OpenAI's /v1/chat/completions."""

import asyncio
import functools
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

import core
from core.server.choices import Choice, gathered, interleaved
from core.server.errors import ApiError
from core.server.protocols import openai
from core.server.protocols.body import Body, Content, Count, Items, Object, function_call, text_in
from core.server.service import Query, ThisExchange
from core.server.wire import Json, new_id

router = APIRouter()


class Function(Body):
    name: str
    arguments: str | Object = "{}"


class Call(Body):
    id: str = ""
    function: Function


class Message(Body):
    unsupported_fields: ClassVar[Mapping[str, object]] = {"audio": None, "function_call": None}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Items[Call] = Field(default_factory=list)
    tool_call_id: str = ""

    def for_template(self) -> Object:
        calls = [
            function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
        ]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_in(self.content, "messages"),
            **{key: value for key, value in optional.items() if value},
        }


class ChatFields(Body):
    """What decides a chat's prompt. /tokenize takes the same."""

    unsupported_fields: ClassVar[Mapping[str, object]] = dict.fromkeys(
        ["chat_template", "function_call", "functions", "web_search_options"]
    )

    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Items[Object] = Field(default_factory=list)
    tool_choice: str | Object = "auto"
    reasoning_effort: str | None = None
    chat_template_kwargs: Object = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Items[Object] | None = None

    def query(self, **fields: Any) -> Query:
        own = {"add_generation_prompt", "continue_final_message", "documents"}
        return Query(
            prompts=[[message.for_template() for message in self.messages]],
            template_args=openai.effort_args(self.reasoning_effort)
            | self.model_dump(include=own, exclude_none=True)
            | self.chat_template_kwargs,
            **openai.tool_settings(self.tools, self.tool_choice),
            **fields,
        )


class ChatRequest(ChatFields, openai.CompletionFields):
    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **ChatFields.unsupported_fields,
        **openai.CompletionFields.unsupported_fields,
        "audio": None,
        "echo": False,
        "modalities": ["text"],
    }

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0


@router.post("/v1/chat/completions")
async def create(body: ChatRequest, exchange: ThisExchange) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    query = body.query(
        n=body.n,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        parallel_calls=body.parallel_tool_calls,
        keywords=body.keywords() | {"logprobs": body.top_logprobs if body.logprobs else None},
    )
    choices, service = await exchange.start(query), exchange.service
    writer = _Writer(service.llm, body.top_logprobs if body.logprobs else None)
    head = openai.envelope("chatcmpl-", "chat.completion" + ".chunk" * body.stream, service.name)
    if body.stream:
        return openai.chunk_stream(head, writer.deltas(choices), choices, body)
    pieces = await gathered(choices)

    def respond() -> Response:
        whole = list(map(writer.whole, choices, pieces))
        return Json({**head, "choices": whole, "usage": openai.usage(choices, body.n)})

    return await asyncio.to_thread(respond) if body.logprobs else respond()


class _Writer:
    def __init__(self, llm: core.RemoteLLM, top_logprobs: int | None) -> None:
        self._llm, self._top_logprobs = llm, top_logprobs

    def whole(self, choice: Choice, pieces: list[core.Completion]) -> Object:
        joined = core.Message.join(piece.message for piece in pieces)
        message = {"role": "assistant", "content": joined.content, **_reasoning(joined)}
        if joined.tool_calls:
            message |= {"content": joined.content or None}
            message |= {"tool_calls": list(map(_new_call, joined.tool_calls))}
        return self._entry(choice, pieces, message=message)

    async def deltas(self, choices: list[Choice]) -> AsyncIterator[Object]:
        begun: set[tuple[int, int]] = set()
        unopened = iter(choices)
        async for choice, piece in interleaved(choices):
            # OpenAI's client needs the choices' first chunks in order, whichever answers first. It
            # would count anything but the role in them twice.
            for each in unopened:
                role = {"role": "assistant", "content": ""}
                yield {"index": each.index, "delta": role, "finish_reason": None}
            message = piece.message
            delta: Object = {"content": message.content} if message.content else {}
            delta |= _reasoning(message)
            for call in message.tool_calls:
                part: Object = {"function": {"arguments": call.arguments}}
                if (choice.index, call.index) not in begun:
                    begun.add((choice.index, call.index))
                    part = _new_call(call)
                delta.setdefault("tool_calls", []).append({"index": call.index, **part})
            if delta or piece.finish_reason or piece.logprobs:
                yield self._entry(choice, [piece], delta=delta)

    def _entry(self, choice: Choice, pieces: list[core.Completion], **text: Object) -> Object:
        return {
            "index": choice.index,
            **text,
            "logprobs": None if self._top_logprobs is None else self._logprobs(pieces),
            "finish_reason": choice.finish_reason,
        }

    def _logprobs(self, pieces: list[core.Completion]) -> Object:
        content = [
            functools.partial(self._position, token, logprobs)
            for piece in pieces
            for token, logprobs in zip(piece.token_ids, piece.logprobs or (), strict=True)
        ]
        return {"content": content, "refusal": None}

    def _position(self, token: int, logprobs: dict[int, float]) -> Object:
        top = [self._token(*pair) for pair in logprobs.items()][: self._top_logprobs]
        return self._token(token, logprobs[token]) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Object:
        spelled, logprob = self._llm.token_bytes(token), max(logprob, openai.LEAST_LOGPROB)
        return {"token": openai.token_text(spelled), "logprob": logprob, "bytes": list(spelled)}


def _reasoning(message: core.Message) -> Object:
    """Clients read one name or the other."""
    text = message.reasoning
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _new_call(call: core.ToolCall) -> Object:
    return function_call(new_id("call_"), call.name, call.arguments)

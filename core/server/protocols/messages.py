"""Anthropic's /v1/messages, which Claude Code speaks."""

import itertools
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from core.server.choices import Choice
from core.server.errors import ApiError, explain, unsupported
from core.server.protocols.blocks import Block, changes_of
from core.server.protocols.body import (
    Body,
    Content,
    Count,
    Items,
    Object,
    Sampling,
    assistant_turn,
    function_call,
    function_tool,
    text_in,
)
from core.server.protocols.openai import ResponseFormat, effort_args
from core.server.service import Query, ThisExchange
from core.server.wire import Events, EventStream, Json, named_event, new_id

router = APIRouter()

_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;)*\s*")
"""It opens Claude Code's system prompt and changes with each request, so no prefix would match."""

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Content

    def for_template(self) -> Iterator[Object]:
        """Tool results are blocks of a user's turn here, and turns of their own in a template."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
        elif self.role == "assistant":
            yield _assistant_turn(self.content)
        else:
            runs = itertools.groupby(self.content, lambda block: block.get("type") == "tool_result")
            for is_result, blocks in runs:
                if is_result:
                    yield from map(_tool_turn, blocks)
                else:
                    yield {"role": self.role, "content": text_in(list(blocks), "messages")}


def _assistant_turn(blocks: list[Object]) -> Object:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:  # Only Anthropic's own models can read it.
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                calls.append(function_call(call_id, name, given))
            case {"type": "tool_use"}:
                raise ApiError("a tool_use block needs an id, a name and an object as its input")
            case _:
                texts.append(block)
    return assistant_turn(text_in(texts, "messages"), "\n\n".join(thoughts), calls)


def _tool_turn(block: Object) -> Object:
    text = "Error: " * bool(block.get("is_error")) + text_in(block.get("content") or "", "messages")
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}


class Tool(Body):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Object | None = None
    strict: bool = False

    def for_template(self) -> Object:
        if self.type != "custom":
            raise unsupported(f"a tool of the type {self.type!r:.50}", "tools")
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_llm(self) -> str | Object:
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class OutputConfig(Body):
    format: ResponseFormat | None = None
    effort: str | None = None


class CountRequest(Body):
    """What decides the prompt."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {"container": None, "mcp_servers": None}

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Content = ""
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def query(self, **fields: Any) -> Query:
        system = _BILLING.sub("", text_in(self.system, "system", separator="\n\n"))
        chat: list[Object] = [{"role": "system", "content": system}] if system else []
        chat += [turn for message in self.messages for turn in message.for_template()]
        thinks = self.thinking.type != "disabled"
        template_args = {"enable_thinking": thinks}
        if thinks:
            template_args |= effort_args(self.output_config.effort)
        if self.messages[-1].role == "assistant":  # The reply continues that turn.
            if chat[-1]["content"] and "tool_calls" not in chat[-1]:
                template_args["continue_final_message"] = True
            elif "tool_calls" not in chat[-1]:
                chat.pop()
        return Query(
            prompts=[chat],
            tools=[tool.for_template() for tool in self.tools] or None,
            tool_choice=self.tool_choice.for_llm(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            template_args=template_args,
            **fields,
        )


class MessagesRequest(CountRequest, Sampling):
    max_tokens: Count
    stop_sequences: Items[str] | None = None
    output_format: ResponseFormat = ResponseFormat()


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, exchange: ThisExchange) -> Response:
    (tokens,) = await exchange.tokenize(body.query())
    return Json({"input_tokens": len(tokens)})


@router.post("/v1/messages")
async def create(body: MessagesRequest, exchange: ThisExchange) -> Response:
    schema = (body.output_config.format or body.output_format).enforced()
    keywords = body.sampling_keywords() | {"stop": body.stop_sequences, "json_schema": schema}
    (choice,) = await exchange.start(body.query(max_tokens=body.max_tokens, keywords=keywords))
    message = {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": exchange.service.name,
    }
    if body.stream:
        return EventStream(
            _stream(message, choice),
            on_error=lambda error: named_event(explain(error).for_anthropic()),
            keep_alive=named_event({"type": "ping"}),
        )
    content = [_content(block) async for step, block in changes_of(choice) if step == "stop"]
    return Json({**message, "content": content, **_ending(choice), "usage": _usage(choice)})


async def _stream(message: Object, choice: Choice) -> Events:
    start = {**message, "content": [], **_ending(choice), "usage": _usage(choice)}
    yield named_event({"type": "message_start", "message": start})
    async for step, index, fields in _block_events(choice):
        yield named_event({"type": f"content_block_{step}", "index": index, **fields})
    yield named_event({"type": "message_delta", "delta": _ending(choice), "usage": _usage(choice)})
    yield named_event({"type": "message_stop"})


async def _block_events(choice: Choice) -> AsyncIterator[tuple[str, int, Object]]:
    async for step, block in changes_of(choice):
        if step == "start":
            yield step, block.index, {"content_block": _content(block)}
        elif step == "delta":
            kind, key = _DELTAS[block.kind]
            yield step, block.index, {"delta": {"type": kind, key: block.deltas[-1]}}
        else:
            if block.kind == "reasoning":
                yield "delta", block.index, {"delta": {"type": "signature_delta", "signature": ""}}
            yield step, block.index, {}


def _content(block: Block) -> Object:
    if block.kind == "call":
        call_id = new_id("toolu_")
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": _input(block)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(block: Block) -> Any:
    """Of a call that was cut off, keep the arguments that are whole, as Anthropic's client does."""
    if block.call and block.call.is_complete:
        return json.loads(block.text)
    try:
        begun = pydantic_core.from_json(block.text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return begun if isinstance(begun, dict) else {}


def _ending(choice: Choice) -> Object:
    if choice.finish_reason == "stop" and choice.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
    return {"stop_reason": _STOP_REASONS.get(choice.finish_reason or ""), "stop_sequence": None}


def _usage(choice: Choice) -> Object:
    """Here the input does not include what was cached. That is known only from the first token."""
    return {
        "input_tokens": len(choice.prompt) - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": choice.tokens,
    }

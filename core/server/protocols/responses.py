"""OpenAI's /v1/responses, which Codex speaks. Nothing is stored between requests."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import ClassVar, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from core.server.choices import Choice
from core.server.errors import OVERFLOW, ApiError, explain, unsupported
from core.server.protocols import openai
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
    text_in,
)
from core.server.service import Query, ThisExchange
from core.server.wire import Events, EventStream, Json, named_event, new_id

router = APIRouter()

_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Items[Object] = Field(default_factory=list)
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = ""

    @property
    def is_assistants(self) -> bool:
        return self.type in ("reasoning", "function_call") or self.role == "assistant"


class Text(Body):
    format: openai.ResponseFormat = openai.ResponseFormat()


class Reasoning(Body):
    effort: str | None = None


class ResponsesRequest(Sampling):
    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(["conversation", "previous_response_id", "prompt"]),
        "background": False,
        "top_logprobs": 0,
    }

    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[Object] = Field(default_factory=list)
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, str] | None = None
    include: Items[str] = Field(default_factory=list)

    def flat_tools(self) -> Iterator[tuple[Object, Object]]:
        """Give each tool as the model sees it, and the fields that name it to the client."""
        for tool in self.tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    for member in members:
                        if not (isinstance(member, dict) and isinstance(member.get("name"), str)):
                            raise ApiError("a tool in a namespace needs a name", param="tools")
                        flat = member | {"name": _flat_name(namespace, member["name"])}
                        yield flat, {"namespace": namespace, "name": member["name"]}
                case _:
                    yield tool, {}

    def query(self) -> Query:
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        system = [Item(role="system", content=self.instructions)] if self.instructions else []
        return Query(
            prompts=[list(_messages(system + items))],
            max_tokens=self.max_output_tokens,
            parallel_calls=self.parallel_tool_calls,
            template_args=openai.effort_args(self.reasoning.effort),
            keywords=self.sampling_keywords() | {"json_schema": self.text.format.enforced()},
            **openai.tool_settings([tool for tool, _ in self.flat_tools()], self.tool_choice),
        )


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _messages(items: list[Item]) -> Iterator[Object]:
    for is_assistants, run in itertools.groupby(items, key=lambda item: item.is_assistants):
        if is_assistants:
            yield _assistant_turn(list(run))
            continue
        for item in run:
            if item.type == "function_call_output":
                content = text_in(item.output, "input")
                yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
            elif item.role:
                role = "system" if item.role == "developer" else item.role
                yield {"role": role, "content": text_in(item.content, "input")}
            else:
                raise ApiError("a message in input needs a role", param="input")


def _assistant_turn(items: list[Item]) -> Object:
    """One reply comes back as several items."""
    texts = [text_in(item.content, "input") for item in items if item.type == "message"]
    thoughts = [text_in(i.content or i.summary, "input") for i in items if i.type == "reasoning"]
    calls = [
        function_call(i.call_id, _flat_name(i.namespace, i.name), i.arguments)
        for i in items
        if i.type == "function_call"
    ]
    content, reasoning = ("\n\n".join(filter(None, each)) for each in (texts, thoughts))
    return assistant_turn(content, reasoning, calls)


@router.post("/v1/responses")
async def create(body: ResponsesRequest, exchange: ThisExchange) -> Response:
    if _LOGPROBS in body.include:
        raise unsupported(_LOGPROBS, "include")
    writer = _Writer(body, exchange.service.name)
    try:
        (choice,) = await exchange.start(body.query())
    except ApiError as error:
        if not (body.stream and error.code == OVERFLOW):
            raise
        # Codex compacts its history only if the overflow is reported inside a stream.
        events = writer.opening() + writer.failure(error)
        return Response(events, media_type="text/event-stream")
    if body.stream:
        return EventStream(writer.stream(choice), writer.failure)
    async for _ in writer.write(choice):
        pass
    return Json(writer.response)


class _Writer:
    """Fills in a response, and gives the events that describe each change to it."""

    def __init__(self, body: ResponsesRequest, model: str) -> None:
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"temperature", "tool_choice", "tools", "top_p"}
        self._names = {tool["name"]: names for tool, names in body.flat_tools() if names}
        self._numbers = itertools.count()
        self.response: Object = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **{name: getattr(body, name) for name in sorted(echoed)},
        }
        try:
            Json(self.response)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the request cannot be repeated in its response: {error}") from None

    async def stream(self, choice: Choice) -> Events:
        yield self.opening()
        async for kind, fields in self.write(choice):
            yield self._event(kind, fields)

    def opening(self) -> str:
        kinds = ("created", "in_progress")
        return "".join(self._event(kind, {"response": self.response}) for kind in kinds)

    def failure(self, error: Exception) -> str:
        problem = explain(error)
        detail = {"code": problem.code or "server_error", "message": str(problem)}
        self.response |= {"status": "failed", "error": detail}
        return self._event("failed", {"response": self.response})

    async def write(self, choice: Choice) -> AsyncIterator[tuple[str, Object]]:
        item: Object = {}
        reasoning_tokens, choice.is_paced = 0, False  # Those are counted one by one.
        async for step, block in changes_of(choice):
            choice.is_paced = block.kind != "reasoning"
            if step == "start":
                item = _new_item(block) | self._names.get(block.name, {})
                yield "output_item.added", {"output_index": block.index, "item": item}
            place = {"item_id": item["id"], "output_index": block.index}
            if block.kind != "call":
                place["content_index"] = 0
            logprobs: Object = {"logprobs": []} if block.kind == "text" else {}
            if step == "delta":
                yield (
                    f"{_EVENTS[block.kind]}.delta",
                    {**place, "delta": block.deltas[-1], **logprobs},
                )
                reasoning_tokens = choice.tokens if block.kind == "reasoning" else reasoning_tokens
            elif step == "start" and block.kind != "call":
                yield "content_part.added", {**place, "part": _part(block)}
            elif step == "stop":
                is_cut_off = choice.finish_reason == "length"
                if block.call:
                    done = {"name": item["name"], "arguments": block.text}
                    item, is_cut_off = item | done, not block.call.is_complete
                    yield "function_call_arguments.done", {**place, **done}
                else:
                    item = item | {"content": [_part(block)]}
                    yield f"{_EVENTS[block.kind]}.done", {**place, "text": block.text, **logprobs}
                    yield "content_part.done", {**place, "part": _part(block)}
                item["status"] = "incomplete" if is_cut_off else "completed"
                self.response["output"].append(item)
                yield "output_item.done", {"output_index": block.index, "item": item}
        self.response |= {"status": "completed", "usage": _usage(choice, reasoning_tokens)}
        if choice.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            self.response |= {"status": "incomplete", "incomplete_details": details}
        yield self.response["status"], {"response": self.response}

    def _event(self, kind: str, fields: Object) -> str:
        number = next(self._numbers)
        return named_event({"type": f"response.{kind}", "sequence_number": number, **fields})


def _new_item(block: Block) -> Object:
    item = {"id": new_id(_ID_PREFIXES[block.kind]), "status": "in_progress"}
    if block.kind == "call":
        call = {"call_id": new_id("call_"), "name": block.name, "arguments": ""}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": []}
    return {"type": "message", **item, "role": "assistant", "content": []}


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(choice: Choice, reasoning_tokens: int) -> Object:
    return {
        "input_tokens": len(choice.prompt),
        "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": choice.tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": len(choice.prompt) + choice.tokens,
    }

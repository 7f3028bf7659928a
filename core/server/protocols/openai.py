"""What OpenAI's endpoints have in common."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from core.server.choices import Choice
from core.server.errors import ApiError, explain, unsupported
from core.server.limits import MAX_CHOICES, MAX_ITEMS
from core.server.protocols.body import Body, Items, Object, Sampling, function_tool
from core.server.wire import Events, EventStream, event, new_id

LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_VLLM_ONLY = (
    *("allowed_token_ids", "bad_words", "prompt_embeds", "prompt_logprobs"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"),
    "truncate_prompt_tokens",
)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(Body):
    """Chat completions wrap the schema in `json_schema`, and responses do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Object | None = None
    flat_schema: Any = Field(default=None, alias="schema")

    def enforced(self) -> Any:
        schema = (self.json_schema or {}).get("schema", self.flat_schema)
        if self.type == "text":
            return None
        if schema is None and self.type == "json_object":
            return {"type": "object"}
        if schema is None:
            raise ApiError("a format of the type json_schema needs a schema")
        return schema


class CompletionFields(Sampling):
    """The fields of both chat completions and completions, with those that vLLM has added."""

    unsupported_fields: ClassVar[Mapping[str, object]] = dict.fromkeys(_VLLM_ONLY) | {
        "include_stop_str_in_output": False,
        "min_tokens": 0,
        "skip_special_tokens": True,
        "use_beam_search": False,
    }

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: str | Items[str] = ""
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[Object, Field(max_length=MAX_ITEMS)] = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat()
    stream_options: StreamOptions = StreamOptions()

    def keywords(self) -> dict[str, Any]:
        same = {"stop_token_ids", "ignore_eos", "seed", "min_p"}
        same |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise ApiError("the keys of logit_bias must be token ids", param="logit_bias") from None
        return {
            **self.sampling_keywords(),
            **{name: getattr(self, name) for name in same},
            "stop": list(filter(None, stops)),
            "logit_bias": bias,
            "json_schema": self.response_format.enforced(),
        }


def tool_settings(tools: list[Object], choice: str | Object) -> dict[str, Any]:
    """Return a query's `tools` and `tool_choice`. Functions may be wrapped, or flat."""
    for tool in tools:
        if (kind := tool.get("type", "function")) != "function":
            raise unsupported(f"a tool of the type {kind!r:.50}", "tools")
    functions = list(map(_function_of, tools))
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools", choice):
            case {"mode": str(choice), "tools": list(allowed)}:
                names = {str(_function_of(tool).get("name")) for tool in allowed}
                functions = [each for each in functions if str(each.get("name")) in names]
            case _:
                raise ApiError("allowed_tools needs a mode and tools", param="tool_choice")
    keys = ("name", "description", "parameters", "strict")
    offered = [function_tool(*map(function.get, keys)) for function in functions]
    return {"tools": offered or None, "tool_choice": choice}


def _function_of(tool: object) -> Object:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) else {}


def effort_args(effort: str | None) -> dict[str, Any]:
    """The template's variables for a reasoning effort."""
    if effort in ("none", "minimal"):
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort} if effort else {}


def token_text(token: bytes) -> str:
    """A part of a character is written as OpenAI does, so that different tokens stay different."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def envelope(prefix: str, kind: str, model: str) -> Object:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


def usage(choices: list[Choice], n: int) -> Object:
    prompt = sum(len(choice.prompt) for choice in choices[::n])
    reply = sum(choice.tokens for choice in choices)
    cached = sum(choice.cached_tokens for choice in choices[::n])
    return {
        "prompt_tokens": prompt,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens": reply,
        "total_tokens": prompt + reply,
    }


def chunk_stream(
    head: Object,
    parts: AsyncIterator[Object],
    choices: list[Choice],
    body: CompletionFields,
    is_heavy: bool = False,
) -> EventStream:
    """Stream a chunk for each of `parts`, which are the entries of `choices`.

    Chunks that may be heavy are encoded in a thread, so that they hold up no other stream.
    """
    options = body.stream_options

    async def events() -> Events:
        async for part in parts:
            chunk = {**head, "choices": [part]}
            if options.continuous_usage_stats:
                chunk["usage"] = usage(choices, body.n)
            yield await asyncio.to_thread(event, chunk) if is_heavy else event(chunk)
        totals = event({**head, "choices": [], "usage": usage(choices, body.n)})
        yield totals * options.include_usage + "data: [DONE]\n\n"

    return EventStream(events(), lambda error: event(explain(error).for_openai()))

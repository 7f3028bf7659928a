"""What the bodies of all requests have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from core.server.errors import ApiError, unsupported
from core.server.limits import MAX_ITEMS

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(max_length=MAX_ITEMS, fail_fast=True)]
Object = dict[str, Any]
Content = str | Items[Object]
Count = Annotated[int, Field(ge=1)]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Body(BaseModel):
    """A null counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(frozen=True)  # A default that is frozen need not be copied.
    unsupported_fields: ClassVar[Mapping[str, object]] = {}
    """Known fields that would change the reply, each with the value at which it does not."""

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in cls.unsupported_fields.items():
            if data.get(name) not in (None, neutral, [], {}):
                raise unsupported(name if neutral is None else f"this value of {name}", name)
        return {name: value for name, value in data.items() if value is not None}


class Sampling(Body):
    """The fields that every protocol spells alike. `LLM.submit` checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: str | None = None
    stream: bool = False

    def sampling_keywords(self) -> dict[str, Any]:
        """A `top_p` of 0 keeps the likeliest token, and vLLM's `top_k` of -1 keeps all."""
        keywords = self.model_dump(include={"temperature", "top_p", "top_k", "cache_salt"})
        if self.top_p == 0:
            return keywords | {"top_p": 1, "top_k": 1}
        return keywords | {"top_k": 0} if self.top_k == -1 else keywords


def text_in(content: object, param: str, separator: str = "\n") -> str:
    """Join a content's parts. Any that is no text is refused, and nothing is ever fetched."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind not in _TEXT_PARTS:
                problem = f"a part of the type {kind!r:.50}; only text is read"
                raise ApiError(f"{param} has {problem}", param=param, code="unsupported_value")
            case _:
                raise ApiError(f"{param} has a part without a type and a text", param=param)
    return separator.join(texts)


def assistant_turn(content: str, reasoning: str, calls: list[Object]) -> Object:
    """Some templates take the mere presence of a key for a call."""
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {k: v for k, v in optional.items() if v}


def function_tool(name: object, description: object, parameters: object, strict: object) -> Object:
    """A tool in the form that chat templates expect."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    if parameters is None:  # Templates loop over the properties.
        function["parameters"] = {"type": "object", "properties": {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_call(call_id: str, name: str, arguments: object) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

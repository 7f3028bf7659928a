"""A reply, taken apart into its reasoning, its content and its tool calls."""

import itertools
import json
from collections.abc import Iterable
from typing import Any, Self

import attrs


@attrs.frozen
class ToolCall:
    """A call of a tool or, in a stream, the part of it that one token adds."""

    index: int
    """Its place among the reply's calls."""

    name: str
    arguments: str
    """JSON text."""

    is_complete: bool
    """Whether the call has ended here, and its arguments are a valid JSON object."""

    content_offset: int = 0
    """How many characters of the message's content came before it."""


@attrs.frozen
class Message:
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @classmethod
    def join(cls, pieces: Iterable[Self]) -> Self:
        """The message that a stream's pieces add up to."""
        pieces = list(pieces)
        offsets = itertools.accumulate((len(piece.content) for piece in pieces), initial=0)
        calls = (
            attrs.evolve(call, content_offset=offset + call.content_offset)
            for piece, offset in zip(pieces, offsets, strict=False)
            for call in piece.tool_calls
        )
        return cls(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            join_calls(calls),
        )

    def to_dict(self) -> dict[str, Any]:
        """The assistant's turn, to continue a chat with. It leaves out incomplete calls."""
        functions = [
            {"name": call.name, "arguments": json.loads(call.arguments)}
            for call in self.tool_calls
            if call.is_complete
        ]
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [{"type": "function", "function": each} for each in functions],
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": self.content, **given}


def join_calls(parts: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls = (list(run) for _, run in itertools.groupby(parts, key=lambda part: part.index))
    return tuple(
        attrs.evolve(call[-1], arguments="".join(part.arguments for part in call)) for call in calls
    )

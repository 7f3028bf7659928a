"""A reply as a series of blocks, which is how the responses and messages protocols stream it."""

from collections.abc import AsyncIterator, Iterator
from typing import Literal, NamedTuple

import attrs

import core
from core.server.choices import Choice

Kind = Literal["reasoning", "text", "call"]
_Part = tuple[Kind, core.ToolCall | None, str]


@attrs.define(eq=False)
class Block:
    index: int
    kind: Kind
    call: core.ToolCall | None
    """The latest part of its call."""

    deltas: list[str] = attrs.field(factory=list)

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def name(self) -> str:
        return self.call.name if self.call else ""


class Change(NamedTuple):
    step: Literal["start", "delta", "stop"]
    block: Block


async def changes_of(choice: Choice) -> AsyncIterator[Change]:
    """Each block starts, grows and stops before the next one starts."""
    block = None
    async for piece in choice.pieces():
        for kind, call, text in _parts(piece.message, block):
            if block is None or not _continues(block, kind, call):
                if block:
                    yield Change("stop", block)
                # A block starts empty, even if its call has come whole in one piece.
                begun = call and attrs.evolve(call, is_complete=False)
                block = Block(block.index + 1 if block else 0, kind, begun)
                yield Change("start", block)
            block.call = call
            if text:
                block.deltas.append(text)
                yield Change("delta", block)
    if block:
        yield Change("stop", block)


def _parts(message: core.Message, block: Block | None) -> list[_Part]:
    """A piece's parts. Reasoning that has resumed waits for the rest of the open block."""
    parts = list(_answer_parts(message))
    if message.reasoning:
        waits = bool(block and parts and _continues(block, *parts[0][:2]))
        parts.insert(1 if waits else 0, ("reasoning", None, message.reasoning))
    return parts


def _answer_parts(message: core.Message) -> Iterator[_Part]:
    """The content and the calls, in the order in which the model wrote them."""
    shown = 0
    for call in message.tool_calls:
        if text := message.content[shown : call.content_offset]:
            yield "text", None, text
        yield "call", call, call.arguments
        shown = call.content_offset
    if text := message.content[shown:]:
        yield "text", None, text


def _continues(block: Block, kind: Kind, call: core.ToolCall | None) -> bool:
    return block.kind == kind and (block.call and block.call.index) == (call and call.index)

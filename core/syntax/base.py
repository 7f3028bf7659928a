"""The declaration of a syntax for tool calls."""

from collections.abc import Callable

import attrs

from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool


def one_per_line(call: str, rules: Rules, allows_several: bool) -> str:
    return rf'{call} ("\n" {call})*' if allows_several else call


def back_to_back(call: str, rules: Rules, allows_several: bool) -> str:
    return f"{call}+" if allows_several else call


@attrs.frozen(kw_only=True)
class ToolSyntax:
    """A syntax is used if it reads back the call that a checkpoint's chat template writes."""

    name: str
    openers: tuple[str, ...] = attrs.field(converter=tuple[str, ...])
    """The texts that a call can begin with."""

    read_call: Callable[[Reply], Reading[object]]
    """Reads on from just before an opener. If it begins no call, the opener is plain text."""

    write_rule: Callable[[Tool, Rules], str]
    """Returns the Lark expression that matches one call of the tool."""

    tags: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    """The texts that must reach `read_call` even where they are special tokens."""

    write_calls: Callable[[str, Rules, bool], str] = one_per_line
    """Returns the expression for a reply's calls, given one call's and whether several may come."""

    needs_ids: bool = False
    """Whether the template needs an id of nine letters and digits on each past call and result."""

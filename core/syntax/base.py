"""The declaration of a syntax for tool calls."""

import pickle
from collections.abc import Callable

import attrs

from core.errors import ArchfitError
from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool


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

    def __attrs_post_init__(self) -> None:
        try:
            pickle.dumps(self)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ArchfitError(
                f"the tool syntax {self.name} cannot be pickled for the server's process "
                f"({error}); define its functions at the top level of a module"
            ) from None

"""Writing a grammar for tool calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from core.errors import ArchfitError

_MAX_CHARACTERS = 2_000_000

JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,64}"}
"""A bound on whitespace keeps a model from writing nothing else."""


class Rules:
    """Each method returns a Lark expression."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        """The name of each expression that has one."""

        self._characters = 0
        self.tags: list[str] = []
        """The rule `tag_N` is still to be defined as the Nth of these, by text or by token."""

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, tag: str) -> str:
        """One of the syntax's `tags`."""
        if tag not in self.tags:
            self.tags.append(tag)
        return f"tag_{self.tags.index(tag)}"

    def json(self, schema: Mapping[str, Any], *, is_strict: bool) -> str:
        """A JSON value. Unless it `is_strict`, keywords that cannot be enforced are passed over."""
        options = {"x-guidance": JSON_OPTIONS | {"lenient": not is_strict}}
        return self._define("json", f"%json {json.dumps({**schema, **options}, allow_nan=False)}")

    def terminal(self, expression: str) -> str:
        """One lexeme, in which regexes can be intersected with `&` and negated with `~`."""
        return self._define("TERMINAL", expression)

    def _define(self, kind: str, expression: str) -> str:
        self._characters += len(expression)
        if self._characters > _MAX_CHARACTERS:
            raise ArchfitError(
                f"the tools' grammar is past the limit of {_MAX_CHARACTERS:,} characters"
            )
        return self.definitions.setdefault(expression, f"{kind}_{len(self.definitions)}")

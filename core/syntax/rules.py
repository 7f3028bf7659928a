"""Writing a grammar for tool calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from core.errors import ArchfitError

_MAX_CHARACTERS = 2_000_000

JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,64}"}
"""A bound on whitespace keeps a model from writing nothing else."""


class Rules:
    """Each method returns a Lark expression."""

    def __init__(self, special: Collection[str] = ()) -> None:
        """`special` names the vocabulary's special tokens."""
        self._special = special
        self._declared: dict[str, str] = {}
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

    def is_special(self, tag: str) -> bool:
        """Whether the tag is a special token, which no regex matches."""
        return tag in self._special

    def json(self, schema: Mapping[str, Any], *, is_strict: bool) -> str:
        """A JSON value. Unless it `is_strict`, keywords that cannot be enforced are passed over."""
        options = {"x-guidance": JSON_OPTIONS | {"lenient": not is_strict}}
        return self._define("json", f"%json {json.dumps({**schema, **options}, allow_nan=False)}")

    def terminal(self, expression: str) -> str:
        """One lexeme, in which regexes can be intersected with `&` and negated with `~`."""
        return self._define("TERMINAL", expression)

    def rule(self, expression: str) -> str:
        """A name for the expression, to use it in several places."""
        return self._define("rule", expression)

    def declare(self, cost: int = 0) -> str:
        """A name to `define` later, so that a rule can refer to itself.

        `cost` counts towards the limit on the grammar's characters.
        """
        self._count(cost)
        self._declared[name := f"declared_{len(self._declared)}"] = ""
        return name

    def define(self, name: str, expression: str) -> None:
        self._count(len(expression))
        self._declared[name] = expression

    def lines(self) -> list[str]:
        """The definitions of all names but the tags'."""
        named = {name: expression for expression, name in self.definitions.items()}
        return [f"{name}: {expression}" for name, expression in (named | self._declared).items()]

    def _define(self, kind: str, expression: str) -> str:
        self._count(len(expression))
        return self.definitions.setdefault(expression, f"{kind}_{len(self.definitions)}")

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MAX_CHARACTERS:
            raise ArchfitError(
                f"the tools' grammar is past the limit of {_MAX_CHARACTERS:,} characters"
            )

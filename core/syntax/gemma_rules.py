"""The grammar of arguments in Gemma 4's syntax.

llguidance knows only JSON, so it gets the numbers, and strings and containers are written out here.
"""

import json
import re
from typing import Any

from core.errors import ArchfitError
from core.syntax.bare_values import require_enforceable, string_regex, unenforceable
from core.syntax.rules import Rules
from core.syntax.tools import Tool
from core.syntax.values import (
    Schema,
    alternatives,
    constants_of,
    properties_of,
    required_of,
    types_of,
)

QUOTE = '<|"|>'
_KEY_WORD = r'[^\s\x00-\x1f:,{}\[\]"<]+'
_BARE_KEY = f"{_KEY_WORD}( {_KEY_WORD})*"
_AS_IN_JSON = {"boolean", "integer", "null", "number"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_LOOSENED = re.compile(r'"(oneOf)": \[|"\$ref": "[^#]')
"""`alternatives` takes the one for anyOf, and the other for any value."""


def arguments_rule(tool: Tool, rules: Rules) -> str:
    if tool.is_strict and (found := _LOOSENED.search(json.dumps(tool.parameters))):
        raise unenforceable(tool, found[1] or "a $ref to another document", "object")
    return _Writer(tool, rules).write()


class _Writer:
    """Each schema gets a rule, which is named first and defined later, so that it may recur."""

    def __init__(self, tool: Tool, rules: Rules) -> None:
        self._tool, self._rules = tool, rules
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, object]] = []

    def write(self) -> str:
        root = self._value(self._tool.parameters)
        while self._undefined:
            name, schema = self._undefined.pop()
            forms = alternatives(schema, self._tool.parameters)
            self._rules.define(name, " | ".join(f"({self._form(form)})" for form in forms))
        return root

    def _value(self, schema: object) -> str:
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = self._rules.declare(cost=len(text))
            self._undefined.append((self._names[text], schema))
        return self._names[text]

    def _form(self, form: Schema) -> str:
        if (constants := constants_of(form)) is not None:
            if not constants:
                raise self._unsatisfiable("an empty enum")
            return " | ".join(map(self._constant, constants))
        types = types_of(form)
        writers = {"string": self._string, "array": self._array, "object": self._object}
        for kind in types:
            require_enforceable(form, kind, self._tool)
        branches = [write(form) for kind, write in writers.items() if kind in types]
        if plain := types & _AS_IN_JSON:
            schema = {key: form[key] for key in sorted(_NUMBER_KEYWORDS & form.keys())}
            schema["type"] = sorted(plain)
            branches.append(self._rules.json(schema, is_strict=self._tool.is_strict))
        return " | ".join(branches)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(self._rules.text(value))
        if isinstance(value, list):
            items = [self._value({"const": item}) for item in value]
            return '"[" ' + ' "," '.join(items) + ' "]"'
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            return self._object({"properties": properties, "required": list(value)})
        return self._rules.text(json.dumps(value))

    def _string(self, form: Schema) -> str:
        if self._rules.is_special(QUOTE):
            return self._quoted(string_regex(form))
        return self._quoted(rf'{string_regex(form)} & ~/(?s:.*<\|"\|>.*)/')

    def _quoted(self, text: str) -> str:
        """Unless the closing tag is a token, it is in the text's lexeme, which would swallow it."""
        rules, quote = self._rules, self._rules.tag(QUOTE)
        if rules.is_special(QUOTE):
            return f"{quote} {rules.terminal(text)} {quote}"
        return f"{quote} {rules.terminal(f'({text}) {rules.text(QUOTE)}')}"

    def _array(self, form: Schema) -> str:
        firsts, others = form.get("prefixItems"), form.get("items", True)
        if isinstance(others, list):  # This is how older drafts write a tuple.
            firsts, others = others, form.get("additionalItems", True)
        least, most = _count(form, "minItems") or 0, _count(form, "maxItems")
        firsts = (firsts if isinstance(firsts, list) else [])[:most]
        if others is False:
            most = len(firsts)
        elif not firsts and most != 0:  # The first item has no comma, so it is written apart.
            firsts = [others]
        if most is not None and least > most:
            raise self._unsatisfiable("a minItems that no array can reach")
        rest = ""
        if most is None or most > len(firsts):
            bounds = f"{max(least - len(firsts), 0)},{'' if most is None else most - len(firsts)}"
            rest = f'("," {self._value(others)}){{{bounds}}}'
        for index, schema in reversed(list(enumerate(firsts))):
            comma, optional = '","' if index else "", "?" if index >= least else ""
            rest = self._rules.rule(f"({comma} {self._value(schema)} {rest}){optional}")
        return f'"[" {rest} "]"'

    def _object(self, form: Schema) -> str:
        """Keys come in alphabetical order, which is how the chat template shows them."""
        rules, properties, required = self._rules, properties_of(form), set(required_of(form))
        others = form.get("additionalProperties", "properties" not in form)
        if others is not False and not (properties or required):
            member = f'{rules.terminal(f"/{_BARE_KEY}/")} ":" {self._value(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # These match the members from a key on: as an object's first, and after an earlier one.
        first = later = '""'
        allowed = {key for key, schema in properties.items() if schema is not False}
        for key in sorted(allowed | required, key=lambda key: (key.lower(), key), reverse=True):
            member = f'{self._key(key)} ":" {self._value(properties.get(key, others))}'
            if key in required:
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first, later = f"{member} {later} | {first}", f'("," {member})? {later}'
            first, later = rules.rule(first), rules.rule(later)
        return f'"{{" {first} "}}"'

    def _key(self, key: str) -> str:
        text = self._rules.text(key)
        return text if re.fullmatch(_BARE_KEY, key) else self._quoted(text)

    def _unsatisfiable(self, cause: str) -> ArchfitError:
        return ArchfitError(f"the schema of the tool {self._tool.name!r} has {cause}")


def _count(form: Schema, keyword: str) -> int | None:
    return max(int(found), 0) if isinstance(found := form.get(keyword), int | float) else None

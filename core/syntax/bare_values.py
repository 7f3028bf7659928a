"""What a grammar can enforce of a schema, in syntaxes whose strings have no escapes."""

from core.errors import ArchfitError
from core.syntax.tools import Tool
from core.syntax.values import Schema

_OUT_OF_REACH = {"not", "if", "oneOf"}
_UNENFORCED = {
    "object": {"const", "dependentRequired", "dependentSchemas", "enum", "maxProperties"}
    | {"minProperties", "patternProperties", "propertyNames", "unevaluatedProperties"},
    "array": {"contains", "unevaluatedItems", "uniqueItems"},
    "string": {"format"},
}


def require_enforceable(schema: Schema, kind: str, tool: Tool) -> None:
    """Refuse a strict tool whose schema for a value of that type says more than a grammar can."""
    unenforced = _OUT_OF_REACH | _UNENFORCED.get(kind, set())
    if tool.is_strict and (keywords := unenforced & schema.keys()):
        raise unenforceable(tool, min(keywords), kind)


def unenforceable(tool: Tool, keyword: str, kind: str) -> ArchfitError:
    return ArchfitError(
        f"the tool {tool.name!r} is strict, and in this model's syntax a grammar cannot "
        f"enforce {keyword} on its {'arguments' if kind == 'object' else f'{kind}s'}"
    )


def string_regex(schema: Schema) -> str:
    """The part of a terminal that matches a string's text, by its length and its pattern."""
    from llguidance import regex_to_lark

    regexes = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
    if "pattern" in schema:
        regexes.append(_anywhere(str(schema["pattern"])))
    return " & ".join(f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes)


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    anything = "(?s:.*)"
    before = "" if pattern.startswith("^") else anything
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        return f"{before}(?:{pattern.removeprefix('^')[:-1]})"
    return f"{before}(?:{pattern.removeprefix('^')}){anything}"

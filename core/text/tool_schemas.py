"""Rewriting tools for a chat template that fails on valid ones."""

import json
from collections.abc import Iterator
from typing import Any

_Tools = list[dict[str, Any]]


def plainer_tools(tools: _Tools) -> Iterator[_Tools]:
    """Yield the tools as they are, and then with more and more changes.

    Only the prompt shows these. A call is still read and enforced by the tool as it was given.
    """
    yield tools
    yield (complete := list(map(_completed, tools)))
    yield json.loads(json.dumps(complete), object_hook=_with_default_as_text)


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates expect a `function` with a description."""
    if not isinstance(function := tool.get("function", tool), dict):
        return tool
    described = function | {"description": function.get("description") or ""}
    return {"type": "function", "function": described}


def _with_default_as_text(schema: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template joins the default of a choice to a string."""
    is_choice = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

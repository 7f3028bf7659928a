"""How models write reasoning and tool calls. It exports what a new syntax is made of."""

from core.syntax.base import ToolSyntax
from core.syntax.json_calls import read_json
from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool

__all__ = ["Reading", "Reply", "Rules", "Tool", "ToolSyntax", "read_json"]

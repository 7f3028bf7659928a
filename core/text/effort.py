"""Asking for more or less reasoning, in the variables that a chat template has for it.

Callers say `enable_thinking` and `reasoning_effort`. A template may know one, both or neither.
"""

from collections.abc import Callable
from typing import Any

from core.syntax.markup import markup_of

_SWITCH, _EFFORT = "enable_thinking", "reasoning_effort"
_LEVELS = ("max", "xhigh", "high", "medium", "low")
_OFF = "none"

_Variables = dict[str, Any]


def with_known_effort(
    variables: _Variables, source: str, attempt: Callable[[_Variables], str | None]
) -> _Variables:
    """`attempt` renders a short chat with the template whose text is `source`, or gives None."""
    wanted = variables.get(_EFFORT)
    if _EFFORT not in source:  # It may have a flag for a level, such as `low_effort`.
        flag = f"{wanted}_effort"
        return {flag: True} | variables if wanted in _LEVELS and flag in source else variables
    if wanted is None and _SWITCH in variables and _SWITCH not in source:
        if not variables[_SWITCH]:
            wanted = _OFF
        elif attempt({}) == attempt({_EFFORT: _OFF}):
            wanted = "medium"
    known = markup_of(source).efforts
    for level in _nearest_first(wanted):
        if (known is None or level in known) and attempt({_EFFORT: level}):
            return variables | {_EFFORT: level}
    return variables


def _nearest_first(wanted: object) -> list[str]:
    """No level of thinking is ever taken to mean none."""
    if wanted == _OFF:
        return [_OFF, *reversed(_LEVELS)]
    if wanted not in _LEVELS:
        return []
    return sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(wanted)))

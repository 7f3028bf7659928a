"""Taking paths, user names and host names out of what other programs wrote."""

import contextlib
import functools
import getpass
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

_ANYONES = {"admin", "cuda", "gpu", "host", "linux", "localhost", "nvidia", "root", "test", "user"}
"""These names identify nobody and are common words, as is any of one or two characters.

They are taken out only of paths and of user@host.
"""

_IN_PATH = r"""[^\s'"`()\[\]{}<>,;=|]"""
_PATH = re.compile(
    rf"""
    (?<=['"`]) (?:~?/|[A-Za-z]:\\) [^'"`\n]+ (?=['"`])  # quoted, so it may have any spaces
    | (?<!{_IN_PATH}) (?!/+(?!{_IN_PATH}))              # a word that is no division sign
      {_IN_PATH}* (?:/|[A-Za-z]:\\|\\\\) {_IN_PATH}*
      (?: (?:\ [\w.-]+){{1,3}} [/\\] {_IN_PATH}* )*     # folders with spaces in their names
    """,
    re.VERBOSE,
)
_NO_PATH = re.compile(r"(\w+/\w{1,2}|\d+/\d+)[.:]?")
"""Such as GB/s, and/or and 3/100."""

_PLACE_IN_FILE = re.compile(r"(:\d+)*[.:]?$")


class Scrubber:
    def __init__(self, public: Iterable[str]) -> None:
        """`public` is what a report states anyway, such as the card's name.

        People name hosts after their cards, and a name that is a word of these tells nothing new.
        """
        known = " ".join(public)
        self._folders = [rf"{re.escape(folder)}(?![^/\\\s'\"])" for folder in _folders()]
        self._names: list[tuple[str, str]] = []
        for names, suffix, mark in ((_hosts(), r"(\.[\w-]+)*", "<host>"), (_users(), "", "<user>")):
            for name in sorted(names, key=len, reverse=True):
                pattern = _as_word(name)
                if len(name) < 3 or name.lower() in _ANYONES or re.search(pattern, known):
                    pattern = f"{pattern}(?=@)" if mark == "<user>" else rf"(?<=@){pattern}"
                self._names.append((f"(?i){pattern}{suffix}", mark))
        self._text = functools.cache(self._scrub_text)  # A report is scrubbed at every result.

    def __call__(self, value: Any) -> Any:
        """Scrub every string of a JSON value. Keys are the format's own, and stay."""
        match value:
            case str():
                return self._text(value)
            case dict():
                return {key: self(item) for key, item in value.items()}
            case list() | tuple():
                return [self(item) for item in value]
        return value

    def _scrub_text(self, text: str) -> str:
        for folder in self._folders:  # These may have characters that would end any other path.
            text = re.sub(folder, "/folder", text)
        text = _PATH.sub(_without_path, text)
        for pattern, mark in self._names:
            text = re.sub(pattern, mark, text)
        return text


def _without_path(match: re.Match[str]) -> str:
    """A line number after a path stays."""
    if _NO_PATH.fullmatch(match[0]):
        return match[0]
    place = _PLACE_IN_FILE.search(match[0])
    return f"<path>{place[0] if place else ''}"


def _as_word(name: str) -> str:
    """A longer name also counts inside an identifier, as in torchinductor_alice."""
    edge = r"\w" if len(name) < 5 else r"[^\W\d_]"
    return rf"(?i:(?<!{edge}){re.escape(name)}(?!{edge}))"


def _users() -> set[str]:
    names = {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names - {""}


def _hosts() -> set[str]:
    name = platform.node()
    return {name, name.partition(".")[0]} - {""}


def _folders() -> list[str]:
    found = {os.path.expanduser("~"), sys.prefix, tempfile.gettempdir()}
    with contextlib.suppress(OSError):
        found.add(os.getcwd())
    return sorted((folder for folder in found if len(folder) > 1), key=len, reverse=True)

"""Taking paths, user names and host names out of what other programs wrote."""

import contextlib
import functools
import os
import platform
import re
import sys
from collections.abc import Iterable
from typing import Any

_ANYONES = {"admin", "cuda", "gpu", "host", "linux", "localhost", "nvidia", "root", "test", "user"}
"""These names identify nobody and are common words, as is any of one or two characters.

They are taken out only of paths and of user@host.
"""

_IN_PATH = r"""[^\s'"`()\[\]{}<>,;=|]"""
_QUOTED = r"""(?:[^'"`\n]|\b'\b)"""
_PATH = re.compile(
    rf"""
    (?<=(?<!\w)['"`]) (?:[A-Za-z]:\\|(?=\S)[^'"`\n/]*/) {_QUOTED}*  # quoted, with any spaces
    | (?<!{_IN_PATH}) (?!/+(?!{_IN_PATH})) {_IN_PATH}* [/\\]        # a word, but no division sign
      (?: \S* (?:\ +[\w.&'()-]+){{0,4}} [/\\] )*                    # folders, with a few spaces
      {_IN_PATH}*
    """,
    re.VERBOSE,
)
_NO_PATH = re.compile(r"(\w*B/s|\d+/\d+|and/or|I/O)[.:]?")

_PLACE_IN_FILE = re.compile(r"(:\d{1,9}){0,2}[.:]?$")


class Scrubber:
    def __init__(self, public: Iterable[str]) -> None:
        """`public` is what any owner's report would state, such as the card's name.

        People name hosts after their cards, and a name that is a word of these tells nothing new.
        """
        known = " ".join(public)
        self._folders = [rf"{re.escape(folder)}(?!\w)" for folder in _folders()]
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
    names = {os.environ.get(name, "") for name in ("USER", "USERNAME", "LOGNAME", "SUDO_USER")}
    with contextlib.suppress(ImportError, KeyError):  # A container's user may have no name.
        import pwd

        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}


def _hosts() -> set[str]:
    name = platform.node()
    return {name, name.partition(".")[0]} - {""}


def _folders() -> list[str]:
    """Those that this process knows of. The environment names the caches and the toolkits."""
    found = {os.path.expanduser("~"), sys.prefix, *map(str, sys.path)}
    found.update(part for value in os.environ.values() for part in value.split(os.pathsep))
    with contextlib.suppress(OSError):
        found.add(os.getcwd())
    folders = (each.rstrip(os.sep) for each in found if os.path.isabs(each))
    return sorted(filter(None, folders), key=len, reverse=True)

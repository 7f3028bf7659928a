"""The errors and warnings that users see."""

import contextlib
import functools
import json
import logging
import re
import traceback
from collections.abc import Iterator
from numbers import Integral

_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters as JSON does, so that text from a file cannot drive a terminal."""
    return _CONTROL.sub(lambda match: json.dumps(match[0]).strip('"'), text)


CLOSED = "this LLM has been closed"


class ArchfitError(Exception):
    """Something that the caller can mend. The message names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


class PromptTooLong(ArchfitError):
    """A prompt that does not fit the context."""


def require_count(name: str, value: object, least: int = 1) -> int:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, int | Integral) or isinstance(value, bool) or int(value) < least:
        raise ArchfitError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def summarize(error: BaseException) -> str:
    """Format a third party's exception as one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


@contextlib.contextmanager
def blaming(owner: str) -> Iterator[None]:
    """Turns a fault in a plugin's code into an error that names its owner."""
    try:
        yield
    except ArchfitError:
        raise
    except (Exception, SystemExit) as error:
        raise ArchfitError(f"{owner} failed with {summarize(error)}") from error


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("archfit").warning("%s", printable(message))


def drop_tracebacks(error: BaseException | None, until: BaseException | None = None) -> None:
    """Drop the error's tracebacks, and those of its causes, so that they keep no tensors alive.

    A REPL or a notebook holds on to the last error. Even a cleared frame holds its function's
    closure, so a traceback stays only as text.
    """
    while error is not None and error is not until and error.__traceback__ is not None:
        error.add_note("Raised in:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__

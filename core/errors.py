"""The errors and warnings that users see."""

import functools
import logging
from numbers import Integral

import torch


class ArchfitError(Exception):
    """Something that the caller can mend. The message names the cause."""


class OutOfMemoryError(ArchfitError, torch.OutOfMemoryError):
    """The device ran out of memory, although the plan fitted when it was made."""


def require_count(name: str, value: object, least: int = 1) -> int:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, int | Integral) or isinstance(value, bool) or int(value) < least:
        raise ArchfitError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def summarize(error: BaseException) -> str:
    """Somebody else's exception as one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("archfit").warning("%s", message)

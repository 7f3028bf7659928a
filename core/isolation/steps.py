"""What a function in a child tells its parent."""

import enum
from collections.abc import Callable


class Phase(enum.StrEnum):
    """What a step is, which decides whose fault a failure is and what counts as a hang."""

    OURS = "ours"
    """Setting up, or computing the expected result."""

    THEIRS = "theirs"
    """The code on trial, which may be compiling."""

    WAITING = "waiting"
    """For the kernels on trial. A host that waits for a GPU spins, so here that is no progress."""


Report = Callable[[str, Phase], None]
"""Announces a step, named so that "while" can precede it."""


class Finding(AssertionError):
    """The code on trial broke its contract. The message is complete as it is."""

"""What a function in a child tells its parent."""

import enum
from collections.abc import Callable


class Phase(enum.StrEnum):
    """What a step is, which decides whose fault a failure is and what counts as a hang."""

    OURS = "ours"
    """archfit's own work: setting up, or computing the expected result."""

    THEIRS = "theirs"
    """Running the code on trial, which may be compiling."""

    WAITING = "waiting"
    """Waiting for the kernels on trial. The host spins meanwhile, so CPU time is not progress."""


Report = Callable[[str, Phase], None]
"""Announces a step, named so that "while" can precede it."""


class Finding(AssertionError):
    """The code on trial broke its contract. The message is complete as it is."""

"""Compile targets, and the devices that each one reaches under NVIDIA's rules."""

import re
from typing import Self

import attrs

from core.device.device import Device
from core.errors import ArchfitError


@attrs.frozen
class Target:
    """A target: "sm_80" and later, the family "sm_120f", exactly "sm_90a", or "cpu"."""

    capability: tuple[int, int] | None
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "cpu":
            return cls(None)
        match = re.fullmatch(r"sm_(\d{1,2})(\d)([af]?)", text)
        if match is None:
            raise ArchfitError(f"{text!r} is not a target such as sm_80, sm_90a, sm_120f or cpu")
        return cls((int(match[1]), int(match[2])), match[3])

    @classmethod
    def of_code(cls, text: str) -> Self:
        """What compiled code runs on: PTX such as "compute_80", or a binary such as "sm_80".

        Unlike its source, a plain binary stays within its major version.
        """
        target = cls.parse(text.replace("compute_", "sm_"))
        return (
            target if target.suffix or not text.startswith("sm_") else cls(target.capability, "f")
        )

    def reaches(self, device: Device) -> bool:
        ours, theirs = self.capability, device.capability
        if ours is None or theirs is None or self.suffix == "a":
            return ours == theirs
        return theirs >= ours and (self.suffix != "f" or theirs[0] == ours[0])

    def __str__(self) -> str:
        if self.capability is None:
            return "a CPU"
        name = "sm_{}{}{}".format(*self.capability, self.suffix)
        return name if self.suffix else f"{name} or later"

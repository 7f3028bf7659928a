"""Compile targets, and the devices that each one reaches under NVIDIA's rules."""

import re
from typing import Self

import attrs

from core.device.device import Device
from core.errors import ArchfitError


@attrs.frozen
class Target:
    """ "sm_80" and later, the family "sm_120f", exactly "sm_90a", or "cpu"."""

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

"""The facts about a device that selection depends on."""

from collections.abc import Sequence

import attrs
import torch

from core.errors import ArchfitError, require_count
from core.units import GiB


def _capability(value: Sequence[int] | None) -> tuple[int, int] | None:
    match value:
        case None:
            return None
        case [int(major), int(minor)] if major > 0 and 0 <= minor <= 9:
            return major, minor
    raise ArchfitError(f"a capability is a pair such as (9, 0), not {value!r}")


@attrs.frozen(kw_only=True)
class Device:
    """A detected device, or one described by hand to plan for it."""

    name: str
    capability: tuple[int, int] | None = attrs.field(converter=_capability)
    """(9, 0) for Hopper; None for a CPU."""

    total_bytes: int
    multiprocessors: int = 0
    shared_memory: int = 0
    """Bytes that one block can opt in to."""

    unified_memory: bool = False
    """Whether the GPU is integrated, so that it shares the host's memory."""

    available_bytes: int = attrs.field()
    """What a model may take, its CUDA context included."""

    index: int | None = None
    """The CUDA ordinal of a GPU in this machine. A GPU without one is only a description."""

    stand_in: "Device | None" = None
    """In a rehearsal, the GPU that really runs the kernels. The other facts are the card's."""

    @available_bytes.default
    def _all_of_it(self) -> int:
        return max(0, require_count("total_bytes", self.total_bytes) - self.host_reserve_bytes)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ArchfitError(f"a device's name must be text, not {self.name!r}")
        require_count("total_bytes", self.total_bytes)
        require_count("available_bytes", self.available_bytes, least=0)
        if self.available_bytes > self.total_bytes:
            raise ArchfitError("available_bytes cannot be above total_bytes")
        if self.unified_memory not in (True, False):
            raise ArchfitError(f"unified_memory must be true or false, not {self.unified_memory!r}")
        for name in ("multiprocessors", "shared_memory") if self.is_gpu else ():
            require_count(f"a GPU's {name}", getattr(self, name))

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def is_here(self) -> bool:
        """False for a profile or any other description, which can only be planned for."""
        return not self.is_gpu or self.index is not None

    @property
    def host_reserve_bytes(self) -> int:
        """What a plan leaves to the host on unified memory: a sixteenth, and at least 1 GiB."""
        return max(self.total_bytes // 16, GiB) if self.unified_memory else 0

    @property
    def arch(self) -> str:
        return "cpu" if self.capability is None else "sm_{}{}".format(*self.capability)

    @property
    def has_bfloat16(self) -> bool:
        return self.capability is None or self.capability >= (8, 0)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the one ahead of it in its stream has ended."""
        return self.capability is not None and self.capability >= (9, 0)

    @property
    def torch_device(self) -> torch.device:
        if not self.is_gpu:
            return torch.device("cpu")
        if self.index is None:
            raise ArchfitError(f"{self} is only a description: it can be planned for, not run on")
        return torch.device("cuda", self.index)

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})" if self.is_gpu else self.name

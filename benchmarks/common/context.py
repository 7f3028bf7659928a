"""What the sections of a run share, so that nothing slow is done twice."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

import core
from benchmarks.common import random_checkpoint
from core.cli.bench import ceilings
from core.cli.bench.loaded import Loaded
from core.cli.bench.workload import Workload
from core.units import MiB

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "benchmarks/configs"
TINY = CONFIGS / "Qwen3.5-tiny"


class Context:
    def __init__(self, device: core.Device, scratch: Path, quick: bool = False) -> None:
        self.device = device
        self.quick = quick
        """Whether to use tiny sizes. Such a run shows that the code works, and nothing of speed."""

        self.workload = self.size(Workload(128, 1024, 128), quick=Workload(5, 6, 4))
        self.scratch = scratch
        """A folder that is deleted after the run."""

        self._held: tuple[object, Loaded] | None = None

    def size(self, full: T, *, quick: T) -> T:
        return quick if self.quick else full

    def config(self, name: str = "Qwen3.5-4B") -> Path:
        return self.size(CONFIGS / name, quick=TINY)

    def load(self, config: Path, **keywords: Any) -> Loaded:
        """An engine on random weights. It stays open until another is asked for, or `release`."""
        if self._held is None or self._held[0] != (config, keywords):
            self.release()
            selection = core.select_backends(config, device=str(self.where), **keywords)
            assert selection.model is not None
            self._held = (config, keywords), Loaded.start(selection, selection.model)
        return self._held[1]

    def release(self) -> None:
        """Leave the device's memory to a section that needs all of it, or that measures it."""
        held, self._held = self._held, None
        if held is not None:
            held[1].engine.close()
        torch.cuda.empty_cache()

    def checkpoint(self, config: Path) -> Path:
        """The config's true shape on disk, with random values, written once."""
        folder = self.scratch / config.name
        return folder if folder.exists() else random_checkpoint.write(config, folder)

    @cached_property
    def read_bandwidth(self) -> float:
        most = self.size(self.device.available_bytes // 4, quick=4 * MiB)
        return ceilings.read_bandwidth(self.device, most)[0]

    @cached_property
    def matmul_rate(self) -> float:
        dtype = torch.bfloat16 if self.device.is_gpu else torch.float32
        return ceilings.matmul_rate(self.device, dtype)

    @property
    def where(self) -> torch.device:
        return self.device.torch_device

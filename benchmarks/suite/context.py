"""What the sections share, so that nothing slow is done twice."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import core
from benchmarks import random_checkpoint
from core.cli.bench import ceilings
from core.cli.bench.loaded import Loaded
from core.cli.bench.workload import Workload

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "benchmarks/configs"
QWEN_4B = CONFIGS / "Qwen3.5-4B"
WORK = Workload(requests=128, input_tokens=1024, output_tokens=128)


class Context:
    def __init__(self, device: core.Device, scratch: Path) -> None:
        self.device = device
        self.scratch = scratch
        """A folder that is deleted after the run."""

        self._held: tuple[object, Loaded] | None = None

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
        return ceilings.read_bandwidth(self.device, self.device.available_bytes // 4)[0]

    @cached_property
    def matmul_rate(self) -> float:
        dtype = torch.bfloat16 if self.device.is_gpu else torch.float32
        return ceilings.matmul_rate(self.device, dtype)

    @property
    def where(self) -> torch.device:
        return self.device.torch_device

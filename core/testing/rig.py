"""Where the kit runs a backend: on the GPU, on the CPU, or in Triton's interpreter."""

import functools
import os
import sys
from collections.abc import Iterable
from itertools import chain
from typing import Self
from unittest import SkipTest

import attrs
import torch
from packaging.requirements import Requirement

from core.device import PROFILES, Device, resolve_device
from core.device.detect import detect_cpu
from core.discovery.offer import Offer, as_served
from core.discovery.toolchain import is_nvrtc, is_triton, needs, shortfalls
from core.errors import ArchfitError
from core.ops import Request
from core.planning.memory import DEFAULT_MAX_BATCH
from core.selection.judge import Setting, objections
from core.testing.exercises import Reach
from core.testing.trial import Trial

_INTERPRETED = Reach(rows=210, sequences=5, context=320)
_INTERPRETED_MULTIPROCESSORS = 4


def refusals(offer: Offer, request: Request, device: Device, installed: bool = True) -> list[str]:
    """The reasons against a backend: its declaration's, and with `installed` the environment's."""
    required = needs(offer.backend, device) if installed else ()
    unmet = {need: tuple(shortfalls(need, device)) for need in required}
    setting = Setting(device=device, cuda_graphs=False, shortfalls=unmet)
    return objections(offer.backend, request, setting)


def uses_triton(offer: Offer) -> bool:
    return any(map(is_triton, _requirements(offer)))


def uses_nvrtc(offer: Offer) -> bool:
    return any(map(is_nvrtc, _requirements(offer)))


def _requirements(offer: Offer) -> Iterable[Requirement]:
    return chain(offer.backend.requires, *dict(offer.backend.requires_on).values())


def prepare_interpreter() -> None:
    """Turn on Triton's interpreter if there is no GPU. That must happen before its import."""
    if _here().is_gpu or os.environ.get("TRITON_INTERPRET") == "1":
        return
    if "triton" in sys.modules:
        raise ArchfitError(
            "without a GPU the kit needs Triton's interpreter, but Triton is already imported: "
            "set TRITON_INTERPRET=1, or call core.testing.cases first"
        )
    os.environ["TRITON_INTERPRET"] = "1"


@attrs.frozen
class Rig:
    offer: Offer
    request: Request
    device: Device

    @classmethod
    def at_hand(cls, offer: Offer, request: Request) -> Self:
        """Find a device here that can run the backend, or raise SkipTest, which pytest honours."""
        served = as_served(offer.backend, request)
        for device in (_here(), detect_cpu()):
            if not refusals(offer, request, device):
                return cls(offer, served, device)
        if uses_triton(offer) and not uses_nvrtc(offer) and not _here().is_gpu:
            # The interpreter multiplies bfloat16 wrongly, so use float32, which is the strictest
            # test.
            wide = attrs.evolve(served, dtype=torch.float32)
            # Prefer newer cards: Triton uses no tensor cores on older ones, which take unusual
            # paths.
            for profile in sorted(PROFILES.values(), key=lambda card: not card.has_bfloat16):
                device = attrs.evolve(profile, multiprocessors=_INTERPRETED_MULTIPROCESSORS)
                if not refusals(offer, request, device):
                    return cls(offer, wide if request.dtype == torch.bfloat16 else served, device)
        raise SkipTest(f"{offer.name} {'; '.join(refusals(offer, request, _here()))}")

    @property
    def is_interpreted(self) -> bool:
        return not self.device.is_here

    def trial(self) -> Trial:
        rows = self.request.max_rows
        reach = Reach(rows=rows, sequences=DEFAULT_MAX_BATCH)
        if self.is_interpreted:
            reach = attrs.evolve(_INTERPRETED, rows=min(rows, _INTERPRETED.rows))
        return Trial(self.offer, self.request, self.device, reach)


@functools.cache
def _here() -> Device:
    return resolve_device(None)[0]

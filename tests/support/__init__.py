"""What the tests of core and of the plugins share."""

from pathlib import Path

import pytest

from core import Device

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the acceptance data is absent")


def relative_error(found, expected):
    found, expected = found.double().cpu(), expected.double().cpu()
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def described_gpu(capability=(9, 0), gib=80, shared_memory=232_448, multiprocessors=132):
    return Device(
        name="described GPU",
        capability=capability,
        total_bytes=int(gib * 2**30),
        shared_memory=shared_memory,
        multiprocessors=multiprocessors,
    )

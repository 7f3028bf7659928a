"""Declares `nvfp4.native`, and `nvfp4.emulated`, which tests its kernels on older GPUs."""

from collections.abc import Iterator
from pathlib import Path

import attrs

from archfit_nvfp4.native import layout, tactics
from core import Backend, Device, Option, Priority, cuda
from core.ops import GemmRequest
from core.tuning import TacticSet

_HERE = Path(__file__).parent
_MAX_OUTPUTS = 65_535 * layout.OUTPUTS  # the limit of a grid's second axis


def backends() -> list[Backend]:
    native = Backend(
        name="native",
        build="archfit_nvfp4.native.gemm:build",
        priority=Priority.SPECIALIZED,
        targets=["sm_100a", "sm_103a", "sm_120f"],
        capturable=True,
        dtypes=["bfloat16", "float16"],
        formats=["nvfp4"],
        quantizes_inputs=True,
        fused=True,
        shared_memory=tactics.SHARED_MEMORY,
        requires=["triton>=3.6"],
        limits=_limits,
        workspace=tactics.workspace,
        weight_bytes=layout.weight_bytes,
        options={"target": Option(_targets)},
        tactics=TacticSet(
            version=2,
            candidates=tactics.candidates,
            sources=[_HERE / "quantize_kernel.py", _HERE / "gemm_kernel.py"],
            compiler="triton",
            layout=layout.NAME,
            draws=_HERE.parent / "draws",
        ),
    )
    # The same kernels with float16 products in the instruction's place, for GPUs that lack it.
    emulated = attrs.evolve(
        native,
        name="emulated",
        priority=Priority.REFERENCE - 1,
        targets=["sm_89"],
        tested_on=["sm_90"],
        options={},
    )
    return [native, emulated]


def _targets(device: Device) -> list[str]:
    """Return the targets that have the block-scaled instruction.

    No plain target has it, and Triton's code for sm_100 runs on one chip only.
    """
    if device.arch.startswith("sm_12"):
        return [target for target in cuda.targets(device) if target != device.arch]
    return [f"{device.arch}a"] if device.arch in ("sm_100", "sm_103") else []


def _limits(request: GemmRequest, device: Device) -> Iterator[str]:
    if request.out_features > _MAX_OUTPUTS:
        yield f"takes at most {_MAX_OUTPUTS} outputs, not {request.out_features}"

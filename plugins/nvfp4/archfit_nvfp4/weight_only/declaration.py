"""Declares and builds `nvfp4.weight_only`."""

from pathlib import Path

from core import Backend, Device, Option, Priority
from core.cuda.weight_only import NVFP4_SLAB, Format, pack_arguments
from core.ops import GemmRequest, GemmWeights, Mxfp4Weight, Nvfp4Weight
from core.tuning import Specialize, TacticSet

_HERE = Path(__file__).parent
_FORMAT = Format(gemm=_HERE / "gemm.cu", passes=_HERE / "passes.cu", slab=NVFP4_SLAB)


def backend() -> Backend:
    return Backend(
        name="weight_only",
        build=build,
        priority=Priority.TUNED,
        targets=["sm_80"],
        tested_on=["sm_90"],
        capturable=True,
        dtypes=["bfloat16", "float16"],
        formats=["nvfp4", "mxfp4"],
        fused=True,
        shared_memory=99 * 1024,
        requires=["nvrtc>=12.0"],
        workspace=_FORMAT.workspace,
        weight_bytes=lambda request, device, target: _FORMAT.weight_bytes(request),
        options={"target": Option(_FORMAT.targets)},
        tactics=TacticSet(
            version=1,
            candidates=_FORMAT.candidates,
            sources=_FORMAT.sources,
            compiler="nvrtc",
            layout="fragments-16x64-e5m3",
            draws=_HERE.parent / "draws",
        ),
    )


def build(
    request: GemmRequest,
    weights: GemmWeights[Nvfp4Weight | Mxfp4Weight],
    device: Device,
    target: str,
) -> Specialize:
    weight = weights.weight
    weight = weight.as_nvfp4() if isinstance(weight, Mxfp4Weight) else weight
    return _FORMAT.build(
        request,
        weights,
        device,
        tensors=pack_arguments(weight),
        row_scales=weight.scales,
        target=target,
    )

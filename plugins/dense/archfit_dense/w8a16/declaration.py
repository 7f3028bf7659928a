"""Declares and builds `dense.fp8_weight_only`."""

from pathlib import Path

from archfit_dense.w8a16.candidates import candidates
from core import Backend, Device, Priority
from core.cuda.weight_only import Format, int4_limits, pack_arguments, row_scales, slab_for
from core.ops import Fp8BlockWeight, Fp8Weight, GemmRequest, GemmWeights
from core.tuning import Specialize, TacticSet

_GEMM, _PASSES = (Path(__file__).with_name(name) for name in ("gemm.cu", "passes.cu"))


def backend() -> Backend:
    any_format = _format_of(
        GemmRequest(dtype="float16", format="fp8", in_features=1, out_features=1)
    )
    return Backend(
        name="fp8_weight_only",
        build=build,
        priority=Priority.TUNED,
        targets=["sm_80"],
        tested_on=["sm_90"],
        capturable=True,
        dtypes=["bfloat16", "float16"],
        formats=["fp8", "fp8_block"],
        fused=True,
        shared_memory=99 * 1024,
        requires=["nvrtc>=12.0"],
        limits=lambda request, device: int4_limits(request),
        workspace=lambda request, device: _format_of(request).workspace(request, device),
        weight_bytes=lambda request, device: _format_of(request).weight_bytes(request),
        tactics=TacticSet(
            version=2,
            candidates=lambda request, *rest: candidates(_format_of(request), request, *rest),
            sources=any_format.sources,
            compiler="nvrtc",
            layout="fragments-e4m3",
        ),
    )


def build(
    request: GemmRequest, weights: GemmWeights[Fp8Weight | Fp8BlockWeight], device: Device
) -> Specialize:
    weight = weights.weight
    return _format_of(request).build(
        request, weights, device, tensors=pack_arguments(weight), row_scales=row_scales(weight)
    )


def _format_of(request: GemmRequest) -> Format:
    return Format(gemm=_GEMM, passes=_PASSES, slab=slab_for(request))

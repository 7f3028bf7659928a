"""From Ampere on: grouped int4 on core's weight-only skeleton."""

import math
from pathlib import Path

import torch

from archfit_awq_qpn import groups
from core import Backend, Device, Option, Priority
from core.cuda.weight_only import Format
from core.ops import GemmRequest, GemmWeights, Int4Weight
from core.tuning import Specialize, TacticSet

_HERE = Path(__file__).parent
_SLAB_ROWS, _SLAB_INPUTS = 16, 128
_DECODED = {torch.float16: 1.0, torch.bfloat16: 2.0**-6}  # of a true weight; see slab.cuh


def backend() -> Backend:
    usual = _format(128, zero_points=True)
    return Backend(
        name="weight_only",
        build=build,
        priority=Priority.TUNED,
        targets=["sm_80"],
        tested_on=["sm_90"],
        capturable=True,
        dtypes=["bfloat16", "float16"],
        formats=["int4"],
        fused=True,
        shared_memory=99 * 1024,
        requires=["nvrtc>=12.0"],
        limits=groups.limits,
        workspace=lambda request, device: _format_of(request).workspace(request, device),
        weight_bytes=lambda request, device, target: _format_of(request).weight_bytes(request),
        options={"target": Option(usual.targets)},
        tactics=TacticSet(
            version=1,
            candidates=lambda request, *rest: _format_of(request).candidates(request, *rest),
            sources=usual.sources,
            compiler="nvrtc",
            layout="fragments-16x128",
        ),
    )


def build(
    request: GemmRequest, weights: GemmWeights[Int4Weight], device: Device, target: str
) -> Specialize:
    weight = weights.weight
    outputs, count = weight.scales.shape
    return _format_of(request).build(
        request,
        weights,
        device,
        tensors=(weight.codes, weight.scales, weight.zeros, count),
        row_scales=torch.full((outputs,), 1 / _DECODED[request.dtype], device=weight.codes.device),
        target=target,
    )


def _format_of(request: GemmRequest) -> Format:
    """A longer group is stored as several of the longest that divides it and a slab."""
    return _format(math.gcd(request.group_size or 0, _SLAB_INPUTS), request.zero_points)


def _format(group: int, zero_points: bool) -> Format:
    row_bytes = _SLAB_INPUTS // 2 + _SLAB_INPUTS // group * (2 + zero_points)
    return Format(
        gemm=_HERE / "gemm.cu",
        passes=_HERE / "passes.cu",
        slab_bytes=_SLAB_ROWS * row_bytes,
        slab_chunks=2,
        defines={"GROUP_INPUTS": group, "ZERO_POINTS": zero_points},
    )

"""4-bit weights with 16-bit activations: NVFP4 on core's weight-only skeleton."""

from pathlib import Path

from core import Backend, Device, Priority
from core.cuda.weight_only import Format, WeightOnlyGemm, candidates
from core.ops import GemmRequest, GemmWeights, Nvfp4Weight
from core.tuning import TacticSet

_HERE = Path(__file__).parent
_FORMAT = Format(gemm=_HERE / "gemm.cu", passes=_HERE / "passes.cu", chunk_bytes=576)
_DECODED_SCALE = 2.0**-7  # see chunk.cuh


def backend() -> Backend:
    return Backend(
        name="weight_only",
        build=build,
        priority=Priority.TUNED,
        targets=["sm_80"],
        tested_on=["sm_90"],
        capturable=True,
        dtypes=["bfloat16", "float16"],
        formats=["nvfp4"],
        fused=True,
        requires=["nvrtc>=12.0"],
        tactics=TacticSet(
            version=1,
            candidates=lambda request, device, rows: candidates(request, device, rows, 576),
            sources=[_HERE / "chunk.cuh"],
            compiler="nvrtc",
            layout="fragments-16x64-e5m3",
        ),
    )


def build(request: GemmRequest, weights: GemmWeights[Nvfp4Weight], device: Device) -> WeightOnlyGemm:
    weight = weights.weight
    tensors = (weight.codes, weight.block_scales)
    return WeightOnlyGemm(request, weights, device, _FORMAT, tensors, weight.scales / _DECODED_SCALE)

"""The declarations. Every selection imports this module, so it leaves Triton alone."""

from collections.abc import Iterator

import core
from core import ops

ARCHFIT_API = 1

BLOCK_K = 32


def matmul(request: ops.GemmRequest, weights: ops.GemmWeights, device: core.Device) -> ops.Gemm:
    transposed = weights.weight.values.T
    return lambda x, residual=None: x @ transposed


def int4_limits(request: ops.GemmRequest, device: core.Device) -> Iterator[str]:
    if (group := request.group_size or request.in_features) % BLOCK_K:
        yield f"takes groups that are a multiple of {BLOCK_K}, not {group}"


@core.hookimpl
def gemm_backends() -> list[core.Backend]:
    return [
        core.Backend(
            name="matmul",
            build=matmul,
            priority=core.Priority.PORTABLE + 1,
            targets=["cpu", "sm_70"],
            dtypes=["float32", "bfloat16", "float16"],
            capturable=True,
        ),
        core.Backend(
            name="int4",
            build="archfit_example.int4:Int4Gemm",
            priority=core.Priority.PORTABLE,
            targets=["sm_80"],
            dtypes=["bfloat16", "float16"],
            formats=["int4"],
            capturable=True,
            requires=["triton>=3.6"],
            limits=int4_limits,
        ),
    ]

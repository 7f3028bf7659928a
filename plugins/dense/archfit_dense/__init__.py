"""16-bit GEMM and the layer ops. This module only declares them."""

from archfit_dense.tiles import SHARED_MEMORY, workspace
from core import Backend, Priority, hookimpl

ARCHFIT_API = 1


@hookimpl
def gemm_backends() -> list[Backend]:
    return [
        Backend(
            name="fused",
            build="archfit_dense.gemm:FusedGemm",
            priority=Priority.TUNED,
            targets=["sm_80"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16"],
            fused=True,
            shared_memory=SHARED_MEMORY,
            requires=["triton>=3.6"],
            workspace=workspace,
        ),
        Backend(
            name="cublas",
            build="archfit_dense.cublas:build",
            priority=Priority.PORTABLE,
            targets=["sm_70"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16", "float32"],
        ),
    ]


@hookimpl
def layer_ops_backends() -> list[Backend]:
    return [
        Backend(
            name="triton",
            build="archfit_dense.layer_ops:build",
            priority=Priority.TUNED,
            targets=["sm_80"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16", "float32"],
            requires=["triton>=3.6"],
        )
    ]

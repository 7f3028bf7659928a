"""Attention over a paged KV cache. This module only declares it."""

from archfit_paged_attention.tiles import limits, shared_memory, workspace
from core import Backend, Priority, hookimpl

ARCHFIT_API = 1


@hookimpl
def attention_backends() -> list[Backend]:
    return [
        Backend(
            name="flash",
            build="archfit_paged_attention.attention:PagedAttention",
            priority=Priority.TUNED,
            targets=["sm_70"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16"],
            fused=True,
            shared_memory=shared_memory,
            requires=["triton>=3.6"],
            limits=limits,
            workspace=workspace,
        )
    ]

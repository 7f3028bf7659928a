"""Gated DeltaNet. This module only declares it."""

from archfit_gdn.tiles import SHARED_MEMORY, limits, workspace
from core import Backend, Priority, hookimpl

ARCHFIT_API = 1


@hookimpl
def recurrence_backends() -> list[Backend]:
    return [
        Backend(
            name="packed",
            build="archfit_gdn.recurrence:GatedDeltaNet",
            priority=Priority.TUNED,
            targets=["sm_70"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16"],
            shared_memory=SHARED_MEMORY,
            requires=["triton>=3.6"],
            limits=limits,
            workspace=workspace,
        )
    ]

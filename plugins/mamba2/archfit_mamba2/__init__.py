"""Declares the Mamba-2 backend."""

from archfit_mamba2.tiles import limits, shared_memory, workspace
from core import Backend, Priority, hookimpl

ARCHFIT_API = 1


@hookimpl
def recurrence_backends() -> list[Backend]:
    return [
        Backend(
            name="packed",
            build="archfit_mamba2.recurrence:Mamba2",
            priority=Priority.TUNED,
            targets=["sm_70"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16"],
            features=["mamba2", "draft_rows"],
            shared_memory=shared_memory,
            requires=["triton>=3.6"],
            limits=limits,
            workspace=workspace,
        )
    ]

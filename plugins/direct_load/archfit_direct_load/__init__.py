"""Declares the backend that loads checkpoints straight to the GPU."""

import os

from core import Backend, Priority, hookimpl

ARCHFIT_API = 1

BUFFERS, BUFFER_BYTES = 12, 8 << 20
"""The pinned staging buffers, each with a thread.

With smaller or more buffers, the threads queue for the GIL. Larger ones fall out of the CPU's
cache.
"""


@hookimpl
def load_backends() -> list[Backend]:
    return [
        Backend(
            name="ring",
            build=f"{__name__}.load:DirectLoad",
            priority=Priority.TUNED,
            targets=["sm_50"],
            tested_on=["sm_90"],
            capturable=False,
            dtypes=["float32", "float16", "bfloat16"],
            limits=lambda request, device: [] if hasattr(os, "preadv") else ["needs os.preadv"],
            # One buffer's worth of scratch for conversions and, on unified memory, the staging
            # buffers too.
            workspace=lambda request, device: BUFFER_BYTES * (1 + BUFFERS * device.unified_memory),
        )
    ]

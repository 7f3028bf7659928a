"""Checkpoints straight to the GPU. This module only declares the backend."""

import os

from core import Backend, Priority, hookimpl

ARCHFIT_API = 1

BUFFERS, BUFFER_BYTES = 12, 8 << 20
"""Smaller or more, and their threads queue for the GIL. Larger, and they fall out of the cache."""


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
            # One buffer's worth to convert in, and the ring where the GPU shares the host's memory.
            workspace=lambda request, device: BUFFER_BYTES * (1 + BUFFERS * device.unified_memory),
        )
    ]

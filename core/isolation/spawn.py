"""Starting a fresh interpreter that imports as this one does.

multiprocessing would fork CUDA's state, or run the user's script again.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any


def spawn(
    modules: Sequence[str],
    environment: Mapping[str, str],
    stderr: int | IO[Any] | None,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Start a child that imports the modules and runs the last one's `serve`, on pipes."""
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("bootstrap.py"), *modules],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        pass_fds=pass_fds,
        env={**os.environ, **environment},
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )
    # The working directory may have changed since our imports, so it goes last.
    path = sorted(map(str, sys.path), key=lambda entry: not os.path.isabs(entry))
    send(process, json.dumps(list(map(os.path.abspath, path))).encode() + b"\n")
    return process


def send(process: "subprocess.Popen[bytes]", data: bytes) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # If it has died, waiting for its answer will show that.
        process.stdin.write(data)
        process.stdin.flush()

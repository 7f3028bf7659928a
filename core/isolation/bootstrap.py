"""A child's main script. It takes `core` from where this file lies, whatever sys.path offers."""

import ctypes
import gc
import importlib.util
import json
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":  # once the parent has gone, nobody else would end a hang
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[:] = json.loads(sys.stdin.buffer.readline())
    spec = importlib.util.spec_from_file_location("core", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["core"] = importlib.util.module_from_spec(spec)
    gc.disable()  # collections would take a fifth of the time of importing torch
    spec.loader.exec_module(sys.modules["core"])
    child = importlib.import_module("core.isolation.child")
    gc.freeze()
    gc.enable()
    child.serve()

"""A child's main script. It imports the modules that its arguments name, and runs the last one's
`serve`. It takes `core` from where this file lies, whatever sys.path offers.
"""

import gc
import importlib.util
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:] = json.loads(sys.stdin.buffer.readline())
    spec = importlib.util.spec_from_file_location("core", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["core"] = importlib.util.module_from_spec(spec)
    gc.disable()  # collections would take a fifth of the time of importing torch
    spec.loader.exec_module(sys.modules["core"])
    *_, child = map(importlib.import_module, sys.argv[1:])
    gc.freeze()
    gc.enable()
    child.serve()

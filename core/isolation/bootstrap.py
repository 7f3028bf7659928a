"""A child's main script. It takes `core` from where this file lies, whatever sys.path offers."""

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
    spec.loader.exec_module(sys.modules["core"])
    importlib.import_module("core.isolation.child").serve()

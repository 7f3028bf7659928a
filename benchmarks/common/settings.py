"""The configuration of a figure that is measured on a whole model."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import attrs

from core.cli.bench.loaded import Loaded
from core.cli.bench.workload import Workload
from core.units import format_dtype


def settings(config: Path, loaded: Loaded, work: Workload) -> dict[str, Any]:
    return {
        "config": shape(config),
        "dtype": format_dtype(loaded.model.dtype),
        "max_batch": loaded.selection.memory.max_batch,
        "max_context": loaded.model.max_context,
        "max_step_tokens": loaded.model.max_step_tokens,
        "cuda_graphs": loaded.selection.cuda_graphs,
        "prefill_graphs": bool(loaded.selection.memory.prefill_graph_bytes),
        **attrs.asdict(work),
    }


def shape(config: Path) -> Any:
    return json.loads((config / "config.json").read_bytes())


def kernels(loaded: Loaded) -> dict[str, Any]:
    """The backends, and how many of their plans are "pinned", "stored" and so on."""
    choices, plans = loaded.selection.to_dict()["choices"], Counter[str]()
    for choice in choices:
        if choice["tuning"]:
            plans += choice["tuning"]["plans"]
    return {"backends": sorted({choice["backend"] for choice in choices}), "plans": dict(plans)}

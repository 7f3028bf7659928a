"""`select_backends`: from a model or hand-made requests, through verdicts, to a `Selection`."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping

import torch

from core import ops
from core.checkpoint.config import Config
from core.checkpoint.repository import open_repository
from core.device import Device, resolve_device
from core.errors import ArchfitError, require_count
from core.model.describe import describe
from core.model.layers import Model
from core.selection import reference
from core.selection.choose import Candidates, Choice, NoBackendError
from core.selection.discovery import discover
from core.selection.judge import Setting, as_served
from core.selection.memory import DEFAULT_MAX_BATCH, MemoryPlan, plan_memory
from core.selection.selection import Selection, glue_for
from core.selection.toolchain import shortfalls
from core.units import parse_bytes, parse_dtype

_log = logging.getLogger("archfit")

Demand = dict[ops.Request, list[str]]
"""Each distinct request, with the names of the layers that make it."""


def select_backends(
    model: str | os.PathLike[str] | None = None,
    *,
    requests: Iterable[ops.Request] | None = None,
    device: Device | torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    max_batch: int | None = None,
    max_context: int = 4096,
    max_step_tokens: int = 2048,
    memory_limit: int | str | None = None,
    cuda_graphs: bool | None = None,
    force: Mapping[str, str] | str | None = None,
) -> Selection:
    """Choose, for every layer, the best installed backend that can run on the device.

    The layers are those of `model` (a folder or a hub id; only its config is read), or
    `requests`, or else a typical one of each operation. docs/usage.md explains the keywords.
    """
    max_context = require_count("max_context", max_context)
    max_step_tokens = require_count("max_step_tokens", max_step_tokens)
    max_batch = None if max_batch is None else require_count("max_batch", max_batch)
    if cuda_graphs not in (None, True, False):
        raise ArchfitError(f"cuda_graphs must be True, False or None, not {cuda_graphs!r}")
    if model is not None and requests is not None:
        raise ArchfitError("give a model or requests, not both")
    device, notes = resolve_device(device)
    available = device.available_bytes
    if memory_limit is not None:
        available = min(available, parse_bytes("memory_limit", memory_limit))

    described = None
    if model is not None:
        repository = open_repository(model)
        config = Config.read(repository)
        dtype = _pick_dtype(dtype, config, device, notes)
        head_rows = min(max(max_batch or 0, DEFAULT_MAX_BATCH), max_step_tokens)
        described = describe(repository, config, dtype, max_context, max_step_tokens, head_rows)
        demand = _model_demand(described)
    else:
        if requests is None:
            requests = _typical_requests(_pick_dtype(dtype, None, device, notes), max_step_tokens)
        demand = _hand_made_demand(requests)

    plugins = discover()
    candidates = Candidates.among(plugins, force)
    choices, graphs = _choose_all(candidates, demand, device, cuda_graphs, notes)
    notes += _fallbacks(choices.values()) if device.is_gpu else ()

    memory = MemoryPlan(available_bytes=available)
    if described is not None:
        workspace = max(_workspace(choice, device) for choice in choices.values())
        memory = plan_memory(described, device, available, max_batch, workspace, graphs)
    broken = tuple(plugin for plugin in plugins if plugin.error)
    for remark in [f"broken plugin {plugin.name}: {plugin.error}" for plugin in broken] + notes:
        _log.warning("%s", remark)
    return Selection(
        device=device,
        cuda_graphs=graphs,
        choices=choices,
        memory=memory,
        model=described,
        broken_plugins=broken,
        notes=tuple(notes),
    )


def _pick_dtype(
    wanted: torch.dtype | str | None, config: Config | None, device: Device, notes: list[str]
) -> torch.dtype:
    if wanted is not None:
        return parse_dtype(wanted)
    if not device.is_gpu:
        return torch.float32
    if config and config.text(config.spelling("dtype", "torch_dtype"), "") == "float16":
        return torch.float16
    if not device.has_bfloat16:
        notes.append(f"running in float16: {device.arch} has no bfloat16")
        return torch.float16
    return torch.bfloat16


def _model_demand(model: Model) -> Demand:
    demand: Demand = {}
    for layer in model.layers:
        demand.setdefault(layer.request, []).append(layer.name)
    demand[ops.LayerOpsRequest(dtype=model.dtype, max_rows=model.max_step_tokens)] = []
    demand[ops.LoadRequest(dtype=model.dtype)] = []
    return demand


def _hand_made_demand(requests: Iterable[ops.Request]) -> Demand:
    listed = list(requests) if isinstance(requests, Iterable) else None
    if listed is None or not all(isinstance(request, ops.Request) for request in listed):
        raise ArchfitError(f"requests must be a list of core.ops requests, not {requests!r}")
    return {request: [] for request in listed}


def _typical_requests(dtype: torch.dtype, rows: int) -> list[ops.Request]:
    return [
        ops.GemmRequest(dtype=dtype, max_rows=rows, in_features=4096, out_features=4096),
        ops.AttentionRequest(dtype=dtype, max_rows=rows, heads=32, kv_heads=8, head_dim=128),
        ops.RecurrenceRequest(
            dtype=dtype, max_rows=rows, key_heads=16, value_heads=32, key_dim=128, value_dim=128
        ),
        ops.MoeRequest(
            dtype=dtype, max_rows=rows, hidden=2048, intermediate=768, experts=128, top_k=8
        ),
        ops.LayerOpsRequest(dtype=dtype, max_rows=rows),
        ops.LoadRequest(dtype=dtype),
    ]


def _choose_all(
    candidates: Candidates,
    demand: Demand,
    device: Device,
    cuda_graphs: bool | None,
    notes: list[str],
) -> tuple[dict[ops.Request, Choice], bool]:
    """The choices, and whether they were made for graphs. One eager layer makes a step eager."""
    required = {need for offer in candidates.offers for need in offer.backend.requires}
    unmet = {need: tuple(shortfalls(need, device)) for need in required}

    def attempt(graphs: bool) -> dict[ops.Request, Choice]:
        setting = Setting(device=device, cuda_graphs=graphs, shortfalls=unmet)
        choices = {r: candidates.choose(r, layers, setting) for r, layers in demand.items()}
        for request, choice in list(choices.items()):
            glue = glue_for(request)
            if as_served(choice.winner.backend, request) is not request and glue not in choices:
                choices[glue] = candidates.choose(glue, [], setting)
        return choices

    if cuda_graphs and not device.is_gpu:
        raise ArchfitError("cuda_graphs=True needs a GPU, and the device is the CPU")
    if cuda_graphs is not None or not device.is_gpu:
        return attempt(bool(cuda_graphs)), bool(cuda_graphs)
    try:
        return attempt(graphs=True), True
    except NoBackendError:
        choices = attempt(graphs=False)
    eager = {
        f"{choice.winner.name} ({request.op})"
        for request, choice in choices.items()
        if not choice.winner.backend.capturable and request.op != "load"
    }
    notes.append(f"running without CUDA graphs: {', '.join(sorted(eager))} cannot be captured")
    return choices, False


def _fallbacks(choices: Iterable[Choice]) -> Iterator[str]:
    """A line for each operation that a GPU leaves to its reference. Loading is not one."""
    causes: dict[str, dict[str, None]] = {}
    for choice in choices:
        op = choice.request.op
        if choice.winner.plugin == reference.NAME and op != "load" and choice.why != "forced":
            reasons = [f"{r.offer.name} {'; '.join(r.reasons)}" for r in choice.rejected]
            causes.setdefault(op, {}).update(dict.fromkeys(reasons or ["no plugin offers it"]))
    for op, found in causes.items():
        yield f"{op} falls back to the slow reference backend: {'; '.join(found)}"


def _workspace(choice: Choice, device: Device) -> int:
    backend = choice.winner.backend
    return int(backend.workspace(as_served(backend, choice.request), device))

"""`select_backends`: from a model or hand-made requests, through verdicts, to a `Selection`."""

import logging
import os
from collections.abc import Iterable, Mapping

import attrs
import torch

from core import ops
from core.checkpoint.config import Config
from core.checkpoint.hub import open_repository, retry_after_squash
from core.device import Device, DeviceLike, resolve_device
from core.discovery import builtin
from core.discovery.options import Options, configure
from core.discovery.plugins import discover, families_of, readers_of
from core.errors import ArchfitError, printable, require_count
from core.models.describe import Description
from core.models.layers import Model
from core.models.shard import Shard
from core.planning.demand import Demand, hand_made_demand, model_demand, typical_requests
from core.planning.experts import Arrangement, Arranger, ExpertOptions
from core.planning.memory import DEFAULT_MAX_BATCH, MemoryPlan, shares_host_memory
from core.ranks import Ranks
from core.selection import agreement
from core.selection import notes as remarks
from core.selection.choose import Candidates, Choice, Choices
from core.selection.chooser import Chooser
from core.selection.selection import Selection
from core.storage import give_triton_a_cache
from core.units import parse_bytes, parse_dtype
from core.verification.verifier import Verifier

_log = logging.getLogger("archfit")
_VERIFY_MODES = ("auto", "always", "never")


class _Default(int):
    """A default value that can be told apart from the same number passed by the user."""


_DEFAULT_CONTEXT = _Default(4096)


@retry_after_squash
def select_backends(
    model: str | os.PathLike[str] | None = None,
    *,
    requests: Iterable[ops.Request] | None = None,
    revision: str | None = None,
    device: DeviceLike = None,
    dtype: torch.dtype | str | None = None,
    max_batch: int | None = None,
    max_context: int = _DEFAULT_CONTEXT,
    max_step_tokens: int = 2048,
    memory_limit: int | str | None = None,
    cuda_graphs: bool | None = None,
    verify: str | bool = "auto",
    moe_backend: str = "auto",
    moe_pool: int | str | None = None,
    force: Mapping[str, str] | str | None = None,
    options: Options | None = None,
    tuning: str = "read-write",
    tensor_parallel: int | Ranks = 1,
) -> Selection:
    """Choose, for every layer, the best installed backend that can run on the device.

    The layers are those of `model` (a folder or a hub id; only its config is read), or
    `requests`, or else a typical one of each operation and weight format. docs/usage.md explains
    the keywords. A number for `tensor_parallel` plans for that many ranks, and needs none of them.
    """
    ranks = tensor_parallel if isinstance(tensor_parallel, Ranks) else None
    if ranks:
        shard = Shard(ranks.rank, ranks.size)
    else:
        shard = Shard(0, require_count("tensor_parallel", tensor_parallel))
    if model is None and shard.ranks > 1:
        raise ArchfitError("tensor_parallel needs a model, whose layers it splits")
    if model is None and revision is not None:
        raise ArchfitError("revision needs a model on the hub")
    is_context_asked = not isinstance(max_context, _Default)
    max_context = require_count("max_context", max_context)
    max_step_tokens = require_count("max_step_tokens", max_step_tokens)
    max_batch = None if max_batch is None else require_count("max_batch", max_batch)
    if cuda_graphs not in (None, True, False):
        raise ArchfitError(f"cuda_graphs must be True, False or None, not {cuda_graphs!r}")
    if isinstance(verify, bool):
        verify = "always" if verify else "never"
    if verify not in _VERIFY_MODES:
        raise ArchfitError(f"verify must be one of {', '.join(_VERIFY_MODES)}, not {verify!r}")
    expert_options = ExpertOptions.parse(moe_backend, moe_pool)
    if model is not None and requests is not None:
        raise ArchfitError("give a model or requests, not both")
    device, notes = resolve_device(device)
    if cuda_graphs and not device.is_gpu:
        raise ArchfitError("cuda_graphs=True needs a GPU, and the device is the CPU")
    if ranks and ranks.without_nccl and device.is_gpu:
        if cuda_graphs:
            raise ArchfitError(f"cuda_graphs=True needs NCCL, but {ranks.without_nccl}")
        notes.append(f"the ranks talk over gloo, without CUDA graphs: {ranks.without_nccl}")
        cuda_graphs = False
    limit = None if memory_limit is None else parse_bytes("memory_limit", memory_limit)
    if ranks:
        device, limit = agreement.least_memory(ranks, device, limit)
    elif shard.ranks > 1 and not device.is_gpu:  # Assume that they share this machine's memory.
        device = attrs.evolve(device, available_bytes=device.available_bytes // shard.ranks)
    if limit is not None and limit >= device.available_bytes:
        limit = None

    plugins = discover()
    broken = tuple(plugin for plugin in plugins if plugin.error)
    for plugin in broken:  # Warn at once, since it may be why the model is about to be refused.
        _log.warning("%s", printable(f"broken plugin {plugin.name}: {plugin.error}"))
    readers = readers_of(plugins)

    described, most_sequences = None, batch_ceiling(max_batch)
    if model is not None:
        repository = open_repository(model, revision)
        config = Config.read(repository)
        dtype = pick_dtype(dtype, config, device, notes)
        head_rows = min(most_sequences, max_step_tokens)
        if ranks:
            kind = "a GPU" if device.is_gpu else "a CPU"
            ranks.require_same("LLM()", {"device": kind, "dtype": dtype, "config": config.values})
        description = Description.read(
            repository, config, families_of(plugins), readers, max_context
        )
        if ranks:  # Their plugins may differ.
            ranks.require_same("LLM()", {"the family's model": attrs.asdict(description.decoder)})
        described = description.model(dtype, max_step_tokens, head_rows, shard)
        notes += remarks.replaced_built_ins(plugins)
        demand = model_demand(described)
        notes += described.notes
        if is_context_asked and described.max_context < max_context:
            notes.append(
                f"max_context is lowered from {max_context} to {described.max_context}, "
                "which is the model's limit"
            )
    elif requests is not None:
        demand = hand_made_demand(requests)
    else:
        dtype = pick_dtype(dtype, None, device, notes)
        demand = hand_made_demand(typical_requests(dtype, max_step_tokens))

    if device.index is not None:
        give_triton_a_cache()
    plugins = configure(plugins, options, tuning, device, limit)
    candidates = Candidates.among(plugins, force, demand)
    verifier = Verifier(device, most_sequences, limit)

    def arranger(model: Model | None, demand: Demand, chooser: Chooser) -> Arranger:
        return Arranger(
            options=expert_options,
            chooser=chooser,
            demand=demand,
            model=model,
            available=device.available_bytes if limit is None else limit,
            max_batch=max_batch,
            ranks_on_host=ranks.on_host if ranks else 1,
            in_awq=in_awq if model is described else lambda group: None,
        )

    def in_awq(group: int) -> MemoryPlan | None:
        assert described is not None
        settings = Config({"group_size": group}, config.origin)
        try:
            awq = attrs.evolve(description, quantization=readers["awq"].read(settings, repository))
            small = awq.model(described.dtype, max_step_tokens, head_rows, shard)
            needs = model_demand(small)
            chooser = Chooser(candidates, needs, device, verifier, cuda_graphs)
            return arranger(small, needs, chooser).arrange().memory
        except ArchfitError:
            return None

    def arrange(candidates: Candidates, cuda_graphs: bool | None) -> tuple[Choices, Arrangement]:
        chooser = Chooser(candidates, demand, device, verifier, cuda_graphs)
        return _verified(arranger(described, demand, chooser), chooser, verifier, verify)

    if ranks and described:
        choices, plan = agreement.settle(ranks, arrange, candidates, cuda_graphs, described)
    else:
        choices, plan = arrange(candidates, cuda_graphs)
    graphs, experts = plan.cuda_graphs, plan.experts

    notes += remarks.failed_trials(verifier)
    if device.is_gpu and cuda_graphs is None and not graphs:
        notes.append(remarks.eager_backends(choices.values(), verifier))
    notes += remarks.fallbacks(choices.values()) if device.is_gpu else ()
    notes += remarks.exact_activations(choices.values()) if described else ()
    notes += remarks.idle_options(choices.values(), options or {})
    notes += remarks.idle_offload(expert_options, candidates.forced, experts, choices)
    if experts and experts.is_offloaded and shares_host_memory(device):
        notes.append(str(experts))
    elif experts:
        _log.info("%s", experts)
    for note in notes:
        _log.warning("%s", printable(note))
    return Selection(
        device=device,
        cuda_graphs=graphs,
        choices=choices,
        memory=plan.memory,
        memory_limit=limit,
        experts=experts,
        model=described,
        ranks=ranks,
        broken_plugins=broken,
        notes=tuple(notes),
    )


def batch_ceiling(max_batch: int | None) -> int:
    """The batch size that requests and verdicts are made for. It does not depend on free memory."""
    return max(max_batch or 0, DEFAULT_MAX_BATCH)


def pick_dtype(
    wanted: torch.dtype | str | None, config: Config | None, device: Device, notes: list[str]
) -> torch.dtype:
    if wanted is not None:
        if parse_dtype(wanted) == torch.bfloat16 and not device.has_bfloat16:
            raise ArchfitError(f"{device.arch} has no bfloat16: use float16, which is its default")
        return parse_dtype(wanted)
    if not device.is_gpu:
        return torch.float32
    stored = config.text("dtype", "") if config else ""
    if stored == "float16":
        return torch.float16
    if not device.has_bfloat16:
        cast = f", so the {stored} weights are converted and must stay below 65,504" * bool(stored)
        notes.append(f"running in float16: {device.arch} has no bfloat16{cast}")
        return torch.float16
    return torch.bfloat16


def _verified(
    arranger: Arranger, chooser: Chooser, verifier: Verifier, mode: str
) -> tuple[Choices, Arrangement]:
    while True:  # Every round but the last rules out a winner.
        # Plan first, so that nobody waits for trials of a model that does not fit.
        plan = arranger.arrange()
        choices, graphs = chooser.choose(plan.demand)
        choices = _verify(choices, verifier, mode, chooser.device, graphs)
        if not any(verifier.failures(c.winner, c.request, graphs) for c in choices.values()):
            return choices, plan


def _verify(
    choices: Choices, verifier: Verifier, mode: str, device: Device, graphs: bool
) -> Choices:
    """Try the winners that need it, and record why each is trusted if it passes."""

    def basis(choice: Choice) -> str | None:
        if choice.winner.plugin == builtin.NAME:  # The others are verified against the references.
            return None
        if mode != "always" and device.arch in choice.winner.backend.tested_on:
            return "tested"
        return "skipped" if mode == "never" else "verified" if device.is_here else "pending"

    marked = {r: attrs.evolve(choice, verification=basis(choice)) for r, choice in choices.items()}
    if device.is_here and mode != "never":
        # A failure that `archfit check` found counts against a tested backend too.
        for status, act in (("tested", verifier.recall), ("verified", verifier.settle)):
            due = [choice for choice in marked.values() if choice.verification == status]
            act([task for c in due for task in verifier.tasks(c.winner, c.request, graphs)])
    return marked

"""`apply`: selecting for a model's sites, and installing the winners."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from core import ops
from core.checkpoint.parameters import Read
from core.cuda import CAPTURE_LOCK
from core.device import DeviceLike
from core.discovery import builtin
from core.errors import ArchfitError, require_count
from core.integrations.transformers import seal
from core.integrations.transformers.replaced import Replaced
from core.integrations.transformers.report import Report
from core.integrations.transformers.site import Site
from core.integrations.transformers.survey import Survey, survey
from core.selection.ahead import tune_ahead
from core.selection.judge import takes_format
from core.selection.select import select_backends
from core.selection.selection import Selection

_KEYWORDS = ("force", "max_step_tokens", "moe_backend", "moe_pool", "options", "tuning", "verify")
"""The keywords of `select_backends` that the caller may pass. transformers decides the rest."""


def apply(model: nn.Module, **keywords: Any) -> Report:
    """Put a loaded transformers model on the backends selected for its device, in place.

    A model that is on them already gives its report.
    """
    if not isinstance(model, PreTrainedModel):
        raise ArchfitError(f"apply takes a transformers model, not a {type(model).__name__}")
    if isinstance(sealed := getattr(model, seal.NAME, None), seal.Seal) and not keywords:
        return sealed.report
    if any(isinstance(module, Replaced) for module in model.modules()):
        raise ArchfitError("this model, or a part of it, is on archfit's backends already")
    device, rows = _device_of(model), step_tokens(keywords)
    found, selection = select_for(survey(model, rows), device, keywords)
    return install(model, found, selection)


def step_tokens(keywords: Mapping[str, Any]) -> int:
    if unknown := keywords.keys() - set(_KEYWORDS):
        raise ArchfitError(f"{min(unknown)} is no keyword here; these are: {', '.join(_KEYWORDS)}")
    return require_count("max_step_tokens", keywords.get("max_step_tokens", 2048))


def select_for(
    found: Survey, device: DeviceLike, keywords: Mapping[str, Any], *others: ops.Request
) -> tuple[Survey, Selection]:
    """Select backends, and drop the sites where transformers would do better than the winner."""

    def select(sites: Mapping[str, Site]) -> Selection:
        requests = [*others, *(site.request for site in sites.values())]
        selection = select_backends(requests=requests, device=device, **keywords)
        if not selection.device.is_here:
            raise ArchfitError(f"{selection.device} is only described, so no model can run on it")
        return selection

    with _without_notes():  # The notes would warn of references that are not going to run.
        trial = select(found.sites)
    reasons = {name: _against(site, trial) for name, site in found.sites.items()}
    sites = {name: site for name, site in found.sites.items() if not reasons[name]}
    left = found.left | {name: reason for name, reason in reasons.items() if reason}
    selection = select(sites)
    tune_ahead(selection)
    return Survey(sites, left), selection


def install(
    model: nn.Module, found: Survey, selection: Selection, read: Read | None = None
) -> Report:
    """Install each site's winner. `read` loads the matrices that are still in the checkpoint."""
    model.requires_grad_(False).eval()
    replaced, left = dict[str, str](), dict(found.left)
    report = Report(replaced=replaced, left=left, selection=selection)
    try:
        for name, site in found.sites.items():
            matrices = {key: matrix.read(read) for key, matrix in site.stored.items() if read}
            site.install(site.module, site.request, selection, matrices)
            replaced[name] = selection.choices[site.request].winner.name
            for part in site.parts:
                left.pop(f"{name}.{part}", None)
            if matrices or isinstance(site.request, ops.MoeRequest):
                del matrices
                _return_freed_memory(selection)
    finally:  # After a failure the model still works, with what has been replaced so far.
        left |= dict.fromkeys(found.sites.keys() - replaced, "a failure stopped before it")
        if replaced:
            dtypes = {found.sites[name].request.dtype for name in replaced}
            seal.Seal(report, dtypes).put_on(model)
    # A kernel may read its weights before the previous kernel has ended, so wait for them here.
    if selection.device.is_gpu:
        torch.cuda.current_stream(selection.device.torch_device).synchronize()
    return report


def _device_of(model: nn.Module) -> torch.device:
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or not {device.type for device in devices} <= {"cpu", "cuda"}:
        found = " and ".join(sorted(map(str, devices))) or "no device"
        raise ArchfitError(f"the model must be whole on a CPU or one CUDA GPU, and is on {found}")
    return devices.pop()


def _against(site: Site, selection: Selection) -> str | None:
    choice = selection.choices[site.request]
    winner, is_attention = choice.winner, isinstance(site.request, ops.AttentionRequest)
    if is_attention and not winner.backend.capturable:  # it would need the mask on the host
        return f"SDPA is better than {winner.name}"
    is_slow = winner.plugin == builtin.NAME and selection.device.is_gpu
    if not is_slow or site.stored or choice.why == "forced":
        return None
    losers = (r for r in choice.rejected if takes_format(r.offer.backend, site.request))
    reasons = "; ".join(f"{r.offer.name} {', '.join(r.reasons)}" for r in losers)
    return f"only the slow reference could run it: {reasons or 'no plugin offers it'}"


def _return_freed_memory(selection: Selection) -> None:
    """Empty torch's cache, or the next layer would split a freed block and keep all of it held."""
    if selection.device.is_gpu:
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _without_notes() -> Iterator[None]:
    log, nothing = logging.getLogger("archfit"), lambda record: False
    log.addFilter(nothing)
    try:
        yield
    finally:
        log.removeFilter(nothing)

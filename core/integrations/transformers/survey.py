"""Going through a model's modules: which could be replaced, and why the others cannot."""

import attrs
from torch import nn

from core.integrations.transformers import attention, delta_net, experts, linear, norm
from core.integrations.transformers.site import Place, Site, Unsuitable

_KINDS = (linear.site_of, norm.site_of, experts.site_of, delta_net.site_of, attention.site_of)
_HEAD_ROWS = 256  # verifying and tuning a whole step's logits would take gigabytes


@attrs.frozen
class Survey:
    """The replaceable modules, and the reasons why the others are left, both by module name."""

    sites: dict[str, Site] = attrs.field(factory=dict)
    left: dict[str, str] = attrs.field(factory=dict)


def survey(model: nn.Module, max_rows: int) -> Survey:
    found, head = Survey(), model.get_output_embeddings()  # type: ignore[operator]
    for name, module in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        rows = min(max_rows, _HEAD_ROWS) if module is head else max_rows
        try:
            if site := _site_of(module, Place(parent=parent, max_rows=rows)):
                found.sites[name] = site
            elif any(True for _ in module.parameters(recurse=False)):
                found.left[name] = f"archfit has no operation for {type(module).__name__}"
        except Unsuitable as reason:
            found.left[name] = str(reason)
    return found


def _site_of(module: nn.Module, place: Place) -> Site | None:
    site = next(filter(None, (kind(module, place) for kind in _KINDS)), None)
    if site and "forward" in vars(module):
        raise Unsuitable("another library has replaced its forward")
    return site

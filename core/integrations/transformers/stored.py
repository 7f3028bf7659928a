"""Where in a checkpoint a transformers model's weights are, and in which format."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from core import ops
from core.checkpoint.parameters import Matrix, Parameter, Read, Stored
from core.checkpoint.quantization.scheme import DENSE, Quantization, Scheme
from core.errors import ArchfitError
from core.formats import Field
from core.integrations.transformers.experts import BANKS, has_plain_banks
from core.integrations.transformers.names import Names
from core.integrations.transformers.survey import Survey
from core.models.matrices import bank, fuse
from core.ops.matrix import MatrixRequest

_EXPERT_PARTS = (
    {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)},
    {"gate_up": ("w1", "w3"), "down": ("w2",)},
)


class Plain(NamedTuple):
    """A tensor that the model holds itself."""

    names: list[str]
    """Its names in the model. A tied tensor has more than one."""

    copies: dict[str, Parameter]
    """Its stored copies by name, which must all be equal."""

    @property
    def parameters(self) -> list[Parameter]:
        return list(self.copies.values())

    def read(self, read: Read) -> Tensor:
        (first, parameter), *others = self.copies.items()
        tensor = read(parameter)
        for name, copy in others:
            if not torch.equal(read(copy), tensor):
                raise ArchfitError(
                    f"tie_word_embeddings is set, but {name} differs from {first}; "
                    "to use both, set it to false in config.json"
                )
        return tensor


class Dequantized(NamedTuple):
    """A router's quantized weight. The family's own code reads it, so the model holds it dense."""

    names: list[str]
    matrix: Matrix
    dtype: torch.dtype

    @property
    def parameters(self) -> list[Parameter]:
        return list(self.matrix.parameters.values())

    def read(self, read: Read) -> Tensor:
        return self.matrix.read(read).dequantize().to(self.dtype)


Held = Plain | Dequantized


@attrs.frozen
class Layout:
    names: Names
    quantization: Quantization

    def assign(self, model: nn.Module, found: Survey) -> list[Held]:
        """Move the sites' matrices out of the model and into `found`. Return the other tensors."""
        stacked: dict[str, Parameter] = {}
        routers: dict[str, Held] = {}
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear) and self.names.is_quantized(name):
                self._linear(name, module, found)
            elif has_plain_banks(module):
                stacked |= self._experts(name, module, found)
            elif _is_router(module) and self.names.is_quantized(name):
                routers[f"{name}.weight"] = self._router(name, module)
        return [routers.get(each.names[0], each) for each in self._plain(model, stacked)]

    def _router(self, name: str, module: Any) -> Dequantized:
        stored, (outputs, inputs) = self.names.module(name) or name, module.weight.shape
        scheme, dtype = self.quantization.scheme_of(stored), module.weight.dtype
        dense = ops.GemmRequest(in_features=inputs, out_features=outputs, dtype=dtype)
        has_bias = getattr(module, "bias", None) is not None
        request = _in_scheme(name, attrs.evolve(dense, bias=has_bias), scheme)
        matrix = fuse(request, [(stored, outputs, scheme)], inputs)
        return Dequantized([f"{name}.weight"], matrix, dtype)

    def _linear(self, name: str, module: nn.Linear, found: Survey) -> None:
        stored = self.names.module(name) or name
        request: Any = _request(name, scheme := self.quantization.scheme_of(stored), found)
        matrix = fuse(request, [(stored, request.out_features, scheme)], request.in_features)
        found.sites[name] = attrs.evolve(
            found.sites[name], request=request, stored={"weight": matrix}
        )
        del module.weight

    def _experts(self, name: str, module: Any, found: Survey) -> dict[str, Parameter]:
        """Give the banks to their site.

        If transformers will run these experts, return them instead.
        """
        spellings = (p for p in _EXPERT_PARTS if self.names.module(f"{name}.0.{p['down'][0]}"))
        parts = next(spellings, _EXPERT_PARTS[0])
        first = f"{name}.0.{parts['down'][0]}"
        stored = self.names.module(first) or first
        scheme = self.quantization.scheme_of(stored) if self.names.is_quantized(first) else DENSE
        is_ours = name in found.sites or scheme != DENSE
        plain = MatrixRequest(dtype=module.down_proj.dtype)
        request = _request(name, scheme, found) if is_ours else plain
        banks: dict[str, Matrix] = {}
        for ours, theirs in BANKS.items():
            shape, whole = getattr(module, theirs).shape, self.names.tensor(f"{name}.{theirs}")
            experts = stored.rsplit(".", 2)[0]
            banks[ours] = bank(request, tuple(shape), experts, parts[ours], scheme, whole)
        if not is_ours:
            return {
                f"{name}.{BANKS[key]}": each.parameters["values"] for key, each in banks.items()
            }
        found.sites[name] = attrs.evolve(found.sites[name], request=request, stored=banks)
        for theirs in BANKS.values():
            delattr(module, theirs)
        return {}

    def _plain(self, model: nn.Module, stacked: dict[str, Parameter]) -> Iterator[Plain]:
        ties: dict[Tensor, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            ties.setdefault(tensor, []).append(name)
        for tensor, names in ties.items():
            present = [name for name in names if self.names.is_stored(name)] or names[:1]
            copies = {n: stacked.get(n) or _whole(self.names.tensor(n), tensor) for n in present}
            yield Plain(names, copies)


def _is_router(module: nn.Module) -> bool:
    """A router that is an `nn.Linear`, or holds one, runs on a backend like any other."""
    is_bare = not isinstance(module, nn.Linear) and "weight" in module._parameters
    return is_bare and type(module).__name__.endswith("Router")


def _request(name: str, scheme: Scheme, found: Survey) -> MatrixRequest:
    if name not in found.sites:
        raise ArchfitError(f"{name} is quantized, but no backend can take it: {found.left[name]}")
    request = found.sites[name].request
    assert isinstance(request, ops.GemmRequest | ops.MoeRequest)
    return _in_scheme(name, request, scheme)


def _in_scheme(name: str, request: MatrixRequest, scheme: Scheme) -> MatrixRequest:
    try:
        return attrs.evolve(request, **scheme.keywords)
    except ArchfitError as error:
        raise ArchfitError(f"{name}: {error}") from error


def _whole(name: str, like: Tensor) -> Parameter:
    stored = Stored(name, tuple(like.shape), None if like.is_floating_point() else like.dtype)
    return Parameter(Field(stored.shape, like.dtype, (0, 0)), lambda is_stored: [stored])

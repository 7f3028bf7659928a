"""What a checkpoint says about a quantized KV cache, and where it stores the scales."""

import functools
from collections.abc import Callable
from typing import Self

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config
from core.checkpoint.parameters import Parameter, Stored
from core.errors import ArchfitError, warn_once
from core.formats import Field

_FP8 = "FP8"
_SCALE = Field((1,), torch.float32, (1.0, 1.0))


@attrs.frozen(kw_only=True)
class KVScheme:
    """The KV cache that a checkpoint was calibrated for."""

    name: str
    """Only the scales of "FP8" are used. Those of another format could clip an FP8 cache."""

    per_head: bool = False

    @classmethod
    def read(cls, settings: Config) -> Self | None:
        """Read a `kv_cache_scheme`, which compressed-tensors and ModelOpt write alike."""
        if not (scheme := settings.section("kv_cache_scheme")).values:
            return None
        name = f"{scheme.text('type', 'int')}{scheme.count('num_bits', 8)}"
        name = _FP8 if name == "float8" else name
        if not scheme.flag("symmetric", True):
            name = f"asymmetric {name}"
        if (strategy := scheme.text("strategy", "tensor")) not in ("tensor", "attn_head"):
            name = f"{name} by {strategy}"
        return cls(name=name, per_head=strategy == "attn_head")

    def notes(self, kv_fp8: bool) -> tuple[str, ...]:
        """How the cache will differ from this one."""
        if not kv_fp8:
            unused = f"the KV cache is not quantized, though the checkpoint suggests {self.name}"
            return (f'{unused}; kv_dtype="fp8" holds it in FP8',)
        if self.name != _FP8:
            return (f"the FP8 KV cache has scales of 1, as the checkpoint's are for {self.name}",)
        if self.per_head:
            return ("the FP8 KV cache takes the largest of the checkpoint's scales for each head",)
        return ()


def kv_scales(
    scheme: KVScheme | None, module: str, projections: tuple[str, str], kv_heads: int, origin: str
) -> dict[str, Parameter]:
    """The `k_scale` and `v_scale` of an attention module's FP8 cache. One that is not stored is 1.

    `projections` names the module's key and value projections. Every rank reads the same scales.
    """
    if scheme and scheme.name != _FP8:
        return {}
    shape = (kv_heads, 1, 1) if scheme and scheme.per_head else ()

    def parts(kind: str, projection: str, is_stored: Callable[[str], bool]) -> list[Stored]:
        if is_stored(f"{module}.{projection}.{kind}_bias"):
            warn_once(f"{origin} goes with KV scales that assume a bias, so 1 is used instead")
            return []
        spellings = (
            f"{module}.{projection}.{kind}_scale",  # ModelOpt
            f"{module}.{kind}_scale",  # compressed-tensors
            f"{module}.attn.{kind}_scale",  # vLLM
            f"{module}.kv_scale",  # Early writers shared one between keys and values.
        )
        if name := next(filter(is_stored, spellings), None):
            return [Stored(name, shape, convert=functools.partial(_largest, name))]
        if scheme:
            warn_once(f"{origin} suggests an FP8 KV cache, but scales are missing, so 1 is used")
        return []

    return {
        f"{kind}_scale": Parameter(_SCALE, functools.partial(parts, kind, projection), default=1.0)
        for kind, projection in zip("kv", projections, strict=True)
    }


def _largest(name: str, scales: Tensor) -> Tensor:
    """The largest head's scale clips no head, and FP8's exponent keeps the others precise."""
    if bad := scales[~(scales.isfinite() & (scales > 0))].tolist():
        raise ArchfitError(
            f"the checkpoint's {name} is {bad[0]:g}, and a KV scale must be positive and finite; "
            'without kv_dtype="fp8" it is not read'
        )
    return scales.amax().view(1)

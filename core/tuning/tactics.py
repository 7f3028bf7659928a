"""What a backend declares about the ways in which it can run one product."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
from attrs import validators

from core.cuda.sizes import power_of_two_up, round_up
from core.device import Device

Tactic = Any
"""A plugin's NamedTuple of integers, strings and booleans."""

Specialize = Callable[[Tactic], Any]
"""Compiles what a tactic needs, and gives the operation."""

_PathLike = str | os.PathLike[str]


def _paths(items: Iterable[_PathLike] | _PathLike) -> tuple[Path, ...]:
    return (Path(items),) if isinstance(items, str | os.PathLike) else tuple(map(Path, items))


def _folder(item: _PathLike | None) -> Path | None:
    return None if item is None else Path(item)


def _names(items: Iterable[str]) -> tuple[str, ...]:
    return (items,) if isinstance(items, str) else tuple(items)


@attrs.frozen(kw_only=True)
class TacticSet:
    """A backend's tactics. Its `build` then packs the weights and returns a `Specialize`."""

    version: int = attrs.field(validator=validators.instance_of(int))
    """Raise it when the candidates change, or what a tactic means."""

    candidates: Callable[[Any, Device, int], Sequence[Tactic]] = attrs.field(
        validator=validators.is_callable()
    )
    """(plain request, device, bucket) -> the legal tactics, the default first. It is pure."""

    sources: tuple[Path, ...] = attrs.field(converter=_paths)
    """The kernels' files."""

    compiler: tuple[str, ...] = attrs.field(converter=_names)
    """"nvrtc", or a distribution such as "triton"; or several."""

    layout: str = attrs.field(validator=validators.instance_of(str))
    """Names the layout of the packed weights and scales."""

    draws: Path | None = attrs.field(default=None, converter=_folder)
    """A folder of pinned draws."""


@functools.cache
def bucket_of(rows: int) -> int:
    """The most rows in the bucket: powers of two, but steps of 256 to 2048 and of 512 to 4096."""
    if 256 < rows <= 4096:
        return round_up(rows, 256 if rows <= 2048 else 512)
    return power_of_two_up(rows)


def buckets_up_to(rows: int) -> list[int]:
    buckets = [1]
    while buckets[-1] < rows:
        buckets.append(bucket_of(buckets[-1] + 1))
    return buckets

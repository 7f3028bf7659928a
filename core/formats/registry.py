"""The formats that this process knows, since a request has only its format's name."""

from collections.abc import Iterable

from core.errors import ArchfitError
from core.formats.act_order import ACT_ORDER
from core.formats.base import WeightFormat
from core.formats.dense import DENSE
from core.formats.fp8 import FP8
from core.formats.fp8_block import FP8_BLOCK
from core.formats.int4 import INT4
from core.formats.mxfp4 import MXFP4
from core.formats.nvfp4 import NVFP4

BUILT_IN = (DENSE, FP8, FP8_BLOCK, INT4, ACT_ORDER, MXFP4, NVFP4)

_known = {each.name: each for each in BUILT_IN}


def register(formats: Iterable[WeightFormat]) -> None:
    """Discovery calls this with the formats of the plugins that it has loaded."""
    _known.update({each.name: each for each in formats})


def is_known(name: str) -> bool:
    return name in _known


def format_named(name: str) -> WeightFormat:
    if name not in _known:
        raise ArchfitError(f"the weight formats are {', '.join(_known)}, not {name!r}")
    return _known[name]

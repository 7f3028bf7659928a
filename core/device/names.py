"""From a card's name, as people type it or its driver prints it, to its profile.

A name has to match in full, because one more word, such as Ti or Laptop, makes it another card.
"""

import math
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile

from core.device.device import Device
from core.device.profiles import PROFILES
from core.units import GiB

_OTHER_NAMES = {
    "v100": ["V100 PCIe"],
    "rtxpro6000": ["RTX PRO 6000 Blackwell Workstation Edition"],
    "gb10": ["DGX Spark", "Spark"],
}
# The brands, and the socket and the kind of memory, as in "NVIDIA H100 80GB HBM3".
_FILLER = re.compile(r"nvidia|geforce|tesla|jetson|agx|sxm\d?|hbm\de?")
_SUGGESTIONS = 3
_LEAST_SIMILARITY = 0.6


def find_profile(name: str) -> Device | None:
    """The profile of exactly that card. Without a size, a name means the card's largest."""
    typed = _normalize(name)
    return next((PROFILES[key] for key in PROFILES if typed in _spellings(key)), None)


def nearest_profiles(name: str) -> list[str]:
    """The names of a few profiles like `name`, the nearest first. There may be none."""
    typed = _normalize(name)
    scores: dict[str, tuple[int, float]] = {}
    for key in PROFILES:
        for model in _models(key):
            matcher = SequenceMatcher(None, typed, model)
            if matcher.ratio() >= _LEAST_SIMILARITY or typed.startswith(model):
                # A name starts with its generation, so a 3070 is nearer to a 3060 than to a 4070.
                score = _common_start(typed, model), matcher.ratio()
                scores[key] = max(score, scores.get(key, score))
    return sorted(scores, key=scores.__getitem__, reverse=True)[:_SUGGESTIONS]


def profile_hint(name: str) -> str:
    """What to tell someone whose `name` is no profile's."""
    nearest = nearest_profiles(name)
    suggestion = f"The nearest: {', '.join(nearest)}. " if nearest else ""
    return (
        f"{suggestion}`archfit devices` lists the profiles. For another card, run "
        "`archfit devices --dump card.json` on its machine, or add `--device PROFILE` and edit "
        "the file."
    )


def _normalize(name: str) -> str:
    words = re.split(r"[\s_-]", name.lower())
    return "".join(word for word in words if not _FILLER.fullmatch(word))


def _common_start(one: str, other: str) -> int:
    """How many characters the two begin with alike, not counting "rtx"."""
    pairs = zip(one.removeprefix("rtx"), other.removeprefix("rtx"), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _models(key: str) -> set[str]:
    """What the card is called, whatever its size."""
    model = key.partition("-")[0]
    described = re.sub(r"\d+ GB$", "", PROFILES[key].name)
    names = [model, model.removeprefix("rtx"), described, *_OTHER_NAMES.get(model, [])]
    return {_normalize(name) for name in names}


def _spellings(key: str) -> Iterator[str]:
    # The size on the box is up to a tenth above what CUDA reports.
    gib = PROFILES[key].total_bytes / GiB
    sizes = range(math.ceil(gib), math.floor(1.1 * gib) + 1)
    for model in _models(key):
        if "-" not in key:
            yield model
        yield from (f"{model}{size}{unit}" for size in sizes for unit in ("gb", "g"))

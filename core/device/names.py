"""From a card's name, as people type it or its driver prints it, to its profile."""

import difflib
import re

from core.device.device import Device
from core.device.profiles import PROFILES


def find_profile(name: str) -> Device | None:
    return PROFILES.get(re.sub(r"[ _-]", "", name.lower()))


def nearest_profiles(name: str) -> list[str]:
    return difflib.get_close_matches(name.lower(), PROFILES)


def profile_hint(name: str) -> str:
    """What to tell someone whose `name` is no profile's."""
    nearest = nearest_profiles(name)
    suggestion = f"The nearest: {', '.join(nearest)}. " if nearest else ""
    return (
        f"{suggestion}`archfit devices` lists the profiles, and `archfit devices --dump card.json` "
        "describes another card."
    )

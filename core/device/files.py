"""A card as a JSON file, so that someone else can plan for it."""

import json
from pathlib import Path

import attrs

from core.device.device import Device
from core.errors import ArchfitError

FORMAT_VERSION = 1

_FIELDS = [field.name for field in attrs.fields(Device) if field.name not in ("index", "stand_in")]
_OPTIONAL = ("available_bytes", "unified_memory")


def dump_device(device: Device) -> str:
    if not device.is_gpu:
        raise ArchfitError("there is no GPU to dump; name a profile for a file to edit")
    facts = {name: getattr(device, name) for name in _FIELDS}
    return json.dumps({"format_version": FORMAT_VERSION, **facts}, indent=2)


def load_device(path: Path) -> Device:
    try:
        facts = json.loads(path.read_bytes())  # from bytes, it detects BOMs and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise ArchfitError(f"the device file {path} cannot be read as JSON: {error}") from error
    try:
        if not isinstance(facts, dict) or "format_version" not in facts:
            raise ArchfitError("it has no format_version; `archfit devices --dump` writes one")
        if (version := facts.pop("format_version")) != FORMAT_VERSION:
            raise ArchfitError(
                f"its format_version is {version!r}, and this archfit reads {FORMAT_VERSION}"
            )
        if unknown := [name for name in facts if name not in _FIELDS]:
            raise ArchfitError(f"{unknown[0]!r} is none of {', '.join(_FIELDS)}")
        facts = {name: value for name, value in facts.items() if value is not None}
        if missing := [name for name in _FIELDS if name not in (*facts, *_OPTIONAL)]:
            raise ArchfitError(f"it lacks {', '.join(missing)}")
        return Device(**facts)
    except ArchfitError as error:
        raise ArchfitError(f"the device file {path}: {error}") from error

"""A run's results as a file, and the rules for setting two of them side by side."""

import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
from attrs.validators import instance_of

from benchmarks.common.figure import Figure
from core import ArchfitError, Device
from core.errors import summarize
from core.storage import write_whole

FORMAT_VERSION = 2
_PACKAGES = ("torch", "triton", "transformers", "cuda-bindings", "fla-core", "freetoken", "archfit")


@attrs.define(kw_only=True)
class Section:
    figures: list[Figure] = attrs.field(factory=list)
    seconds: float = 0.0
    error: str | None = None


@attrs.frozen(kw_only=True)
class Results:
    card: dict[str, Any] = attrs.field(validator=instance_of(dict))
    driver: str | None
    versions: dict[str, str] = attrs.field(validator=instance_of(dict))
    commit: str | None
    sections: dict[str, Section] = attrs.field(factory=dict)

    @classmethod
    def begin(cls, device: Device) -> Self:
        card = {"name": device.name, "arch": device.arch}
        driver = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        commit = _output_of("git", "describe", "--always", "--dirty", "--exclude=*")
        return cls(card=card, driver=driver, versions=_versions(), commit=commit)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) not in (1, FORMAT_VERSION):
                raise ArchfitError(f"{path} has format {version!r}, not {FORMAT_VERSION}")
            sections = {
                name: Section(**section | {"figures": list(map(_figure, section["figures"]))})
                for name, section in fields.pop("sections").items()
            }
            if "name" not in fields["card"]:
                raise ArchfitError(f"{path} does not name its card")
            return cls(**fields, sections=sections)
        except TypeError as error:  # A validator's message is its first argument.
            raise ArchfitError(f"cannot read results from {path}: {error.args[0]}") from error
        except (OSError, ValueError, KeyError, AttributeError) as error:
            raise ArchfitError(f"cannot read results from {path}: {summarize(error)}") from error

    def write(self, path: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **attrs.asdict(self)}
        save(path, json.dumps(fields, indent=2) + "\n")

    @property
    def figures(self) -> dict[str, Figure]:
        return {f.name: f for section in self.sections.values() for f in section.figures}


def _figure(fields: dict[str, Any]) -> Figure:
    fields.pop("bar", None)  # Format 1 stored a target with each figure.
    return Figure(**fields)


def save(path: Path, text: str) -> None:
    try:
        write_whole(path, text.encode())
    except OSError as error:
        raise ArchfitError(f"cannot write {path}: {summarize(error)}") from error


def compare(before: Results, after: Results) -> list[str]:
    """Lines that say what changed. The software may differ, since that is what one compares."""
    _require_alike(before, after)
    old, new = before.figures, after.figures
    if not old.keys() & new.keys():
        raise ArchfitError("the runs have no figure in common")
    lines = list(_differences(_software(before), _software(after)))
    for name in old | new:
        values = (run[name].formatted if name in run else "not run" for run in (old, new))
        lines.append(f"{name}: {' -> '.join(values)}")
    return lines


def merge(parts: Sequence[Results]) -> Results:
    """Runs of some sections each, as one. Of a section that ran twice, the later run is kept.

    A package may be missing from a part, as only some sections need the peers.
    """
    merged = parts[0]
    for part in parts[1:]:
        _require_alike(merged, part)
        one, other = _software(merged), _software(part)
        if differences := list(_differences(other | one, one | other)):
            raise ArchfitError(f"the runs' software differs: {'; '.join(differences)}")
        versions, sections = merged.versions | part.versions, merged.sections | part.sections
        merged = attrs.evolve(merged, versions=versions, sections=sections)
    return merged


def _require_alike(one: Results, other: Results) -> None:
    differences = [f"the card's {line}" for line in _differences(one.card, other.card)]
    for name, figure in one.figures.items():
        if twin := other.figures.get(name):
            lines = _differences(figure.configuration, twin.configuration)
            differences += [f"in '{name}', {line}" for line in lines]
    if differences:
        raise ArchfitError(f"the runs' configurations differ: {'; '.join(differences)}")


def _differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[str]:
    for key in {**one, **other}:
        first, second = one.get(key), other.get(key)
        if isinstance(first, dict) and isinstance(second, dict):
            yield from (f"{key}.{line}" for line in _differences(first, second))
        elif first != second:
            yield f"{key} is {first} and then {second}"


def _software(results: Results) -> dict[str, Any]:
    return {"commit": results.commit, "driver": results.driver, **results.versions}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        for package in importlib.metadata.distributions(name=name):
            versions.setdefault(name, package.version)
    return versions


def _output_of(*command: str) -> str | None:
    """Its first line, or None where the program is missing or fails."""
    try:
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    except OSError:
        return None
    return None if done.returncode else done.stdout.partition("\n")[0]

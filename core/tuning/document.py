"""The file format of stored plans and of draws, which docs/tuning.md describes."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Self

import attrs
import torch

from core.errors import ArchfitError
from core.ops import Request
from core.units import format_dtype

FORMAT_VERSION = 1

Identity = Mapping[str, Any]
"""All that plans depend on besides their requests, as JSON holds it."""


class DamagedError(ArchfitError):
    """The file is corrupt, so it may be replaced."""


class ForeignError(ArchfitError):
    """The file is for another version or configuration, so it is neither used nor replaced."""


@attrs.frozen(kw_only=True)
class Plan:
    request: Mapping[str, Any]
    """The fields that are not at their defaults, so that a new field leaves old plans valid."""

    rows: int
    tactic: Mapping[str, Any]
    microseconds: Mapping[str, float] = attrs.field(factory=dict, eq=False)
    """The measured times of the "winner" and the "default". They are only for information."""

    @property
    def address(self) -> tuple[str, int]:
        return json.dumps(self.request, sort_keys=True), self.rows


Plans = dict[tuple[str, int], Plan]
"""Plans by their `address`."""


def blank_plan(key: Request) -> Plan:
    """Return the key as a file stores it: a plan that has no tactic yet."""
    fields = attrs.asdict(key, filter=lambda f, value: f.name != "max_rows" and value != f.default)
    request = {k: format_dtype(v) if isinstance(v, torch.dtype) else v for k, v in fields.items()}
    return Plan(request=request, rows=key.max_rows, tactic={})


def fingerprint(identity: Identity) -> str:
    canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def differences(theirs: Identity, ours: Identity, partial: bool = False) -> dict[str, str]:
    """Describe each field that differs. With `partial`, those that `ours` lacks do not count."""
    names = ours if partial else {**ours, **theirs}
    return {
        name: f"{name} is {show(theirs.get(name))}, not {show(ours.get(name))}"
        for name in names
        if (name in theirs, theirs.get(name)) != (name in ours, ours.get(name))
    }


def show(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}={item}" for name, item in value.items()) or "none"
    return "none" if value is None else str(value)


@attrs.frozen
class Document:
    identity: Identity
    plans: Plans

    def encode(self) -> bytes:
        """Encode as JSON with one plan on each line, in a fixed order."""
        head = {
            "format_version": FORMAT_VERSION,
            "fingerprint": fingerprint(self.identity),
            "identity": self.identity,
            "plans": [],
        }
        plans = (json.dumps(attrs.asdict(self.plans[address])) for address in sorted(self.plans))
        lines = ",\n".join(f"    {plan}" for plan in plans)
        opening = json.dumps(head, indent=2).removesuffix("]\n}")
        return f"{opening}\n{lines}\n  ]\n}}\n".encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            parsed = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"it is not JSON ({error})") from error
        match parsed:
            case {"format_version": int(version)} if version != FORMAT_VERSION:
                raise ForeignError(f"its format_version is {version}, not {FORMAT_VERSION}")
            case {"format_version": int(), "identity": dict(identity), "plans": list(entries)}:
                plans = {plan.address: plan for plan in map(_decode_plan, entries)}
            case _:
                raise DamagedError("it lacks a format_version, an identity or plans")
        if len(plans) < len(entries):
            raise DamagedError("it has two plans for one request and bucket")
        if (stated := parsed.get("fingerprint")) != fingerprint(identity):
            raise DamagedError(f"its fingerprint {stated} is not that of its identity")
        return cls(identity, plans)


def _decode_plan(entry: Any) -> Plan:
    match entry:
        case {"request": dict(request), "rows": int(rows), "tactic": dict(tactic)}:
            times = entry.get("microseconds", {})
            return Plan(request=request, rows=rows, tactic=tactic, microseconds=times)
    raise DamagedError(f"{entry!r:.80} is not a plan")

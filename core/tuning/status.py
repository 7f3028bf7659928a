"""Where a request's plans come from, and why other plans do not apply: for the report."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from core.ops import Request
from core.tuning.document import Document, blank_plan, fingerprint, show
from core.tuning.planner import Planner
from core.tuning.store import Store

_ORIGINS = ("installed", "pinned", "stored", "missing")
_MISSING = {"read-write": "to be tuned on first use", "frozen": "missing, and tuning is frozen"}


def status(planner: Planner, request: Request) -> dict[str, Any]:
    keys = planner.tunable.keys(request)
    found = {} if planner.mode == "off" else planner.find(keys)
    origins = Counter(found[key].origin if key in found else "missing" for key in keys)
    state: dict[str, Any] = {
        "mode": planner.mode,
        "fingerprint": None,
        "plans": {origin: origins[origin] for origin in _ORIGINS},
        "draws": [],
        "passed_over": [],
    }
    if planner.mode == "off":
        return state

    files = [("pinned", path, draw) for path, draw in planner.draws.items()]
    if planner.tunable.device.is_here:
        state["fingerprint"] = fingerprint(planner.identity)
        for kind in ("installed", "stored") if origins["missing"] else ():
            files += [(kind, *other) for other in Store(planner.identity, kind).others()]
    used = {id(one.plan) for one in found.values()}
    damaged = []
    for origin, path, document in files:
        entry: dict[str, Any] = {"file": path.name, "origin": origin}
        if not isinstance(document, Document):
            damaged.append(entry | {"fields": [], "reason": document})
        elif differing := planner.mismatch(document):
            reason = "; ".join(differing.values())
            state["passed_over"].append(entry | {"fields": list(differing), "reason": reason})
        elif used & set(map(id, document.plans.values())):
            assumed = {k: v for k, v in document.identity.items() if k not in planner.identity}
            state["draws"].append({"file": path.name, "assumes": assumed})
        elif origin == "pinned" and (why := _why_no_plan(document, keys[0])):
            state["passed_over"].append(entry | why)
    state["passed_over"].sort(key=lambda entry: len(entry["fields"]))
    state["passed_over"] += damaged
    return state


def _why_no_plan(draw: Document, key: Request) -> dict[str, Any] | None:
    """Say why a draw of the right identity has no plan for the key's shape, or return None."""
    ours = blank_plan(key).request
    dtypes = {
        show(plan.request.get("dtype"))
        for plan in draw.plans.values()
        if {**plan.request, "dtype": ours["dtype"]} == ours
    }
    if not dtypes:
        return {"fields": [], "reason": "it has no plan for this shape"}
    if ours["dtype"] in dtypes:
        return None
    reason = f"dtype is {' or '.join(sorted(dtypes))}, not {ours['dtype']}"
    return {"fields": ["dtype"], "reason": reason}


def in_words(state: dict[str, Any]) -> Iterator[str]:
    """Yield the report's lines. Of the unused files, only each origin's closest match is named."""
    if state["mode"] == "off":
        yield "default tactics: tuning is off"
        return
    words = {"missing": _MISSING[state["mode"]]}
    counts = (f"{n} {words.get(origin, origin)}" for origin, n in state["plans"].items() if n)
    yield f"plans for each shape: {', '.join(counts)}"
    for draw in state["draws"]:
        assumed = ", ".join(f"{name} is {show(value)}" for name, value in draw["assumes"].items())
        yield f"uses the pinned draw {draw['file']}" + (f" if {assumed}" if assumed else "")
    closest = {entry["origin"]: entry for entry in reversed(state["passed_over"])}
    for origin, entry in sorted(closest.items()):
        if not state["plans"][origin]:
            what = "stored plans" if origin == "stored" else f"{origin} draw"
            yield f"does not use the {what} {entry['file']}: {entry['reason']}"

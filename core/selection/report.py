"""A selection as plain data, and that data as text."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from core.units import format_bytes, format_dtype

if TYPE_CHECKING:
    from core.selection.choose import Choice
    from core.selection.selection import Selection

FORMAT_VERSION = 1


def as_dict(selection: "Selection") -> dict[str, Any]:
    device, memory, model = selection.device, selection.memory, selection.model
    return {
        "format_version": FORMAT_VERSION,
        "device": {
            "name": device.name,
            "arch": device.arch,
            "unified_memory": device.unified_memory,
        },
        "model": model
        and {
            "name": model.repository.name,
            "dtype": format_dtype(model.dtype),
            "max_batch": memory.max_batch,
            "max_context": model.max_context,
            "max_step_tokens": model.max_step_tokens,
            "kv_tokens": memory.kv_pages * model.page_size,
        },
        "cuda_graphs": selection.cuda_graphs,
        "memory": {
            "weight_bytes": memory.weight_bytes,
            "needed_bytes": memory.needed_bytes,
            "planned_bytes": memory.planned_bytes,
            "available_bytes": memory.available_bytes,
            "parts": dict(memory.parts),
        },
        "choices": [_choice(choice) for choice in selection.choices.values()],
        "broken_plugins": [{"name": p.name, "error": p.error} for p in selection.broken_plugins],
        "notes": list(selection.notes),
    }


def _choice(choice: "Choice") -> dict[str, Any]:
    return {
        "op": choice.request.op,
        "format": choice.request.weight_format,
        "request": str(choice.request),
        "layers": list(choice.layers),
        "plugin": choice.winner.plugin,
        "backend": choice.winner.name,
        "placement": "resident" if choice.request.op == "moe" else None,
        "why": choice.why,
        "rejected": [
            {"plugin": r.offer.plugin, "backend": r.offer.name, "reasons": list(r.reasons)}
            for r in choice.rejected
        ],
    }


def as_text(plan: dict[str, Any]) -> str:
    device, model, memory = plan["device"], plan["model"], plan["memory"]
    graphs = "on" if plan["cuda_graphs"] else "off"
    lines = [f"device  {device['name']} ({device['arch']}), CUDA graphs {graphs}"]
    if model:
        sizes = {key: format_bytes(value) for key, value in memory.items() if key != "parts"}
        parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in memory["parts"].items() if n)
        lines += [
            "model   {name}, {dtype}, up to {max_batch} x {max_context} tokens".format(**model),
            "memory  needs {needed_bytes} of {available_bytes}: ".format(**sizes) + parts,
            f"        {sizes['planned_bytes']} with the KV pool of {model['kv_tokens']} tokens",
        ]
    lines += ["", *_choice_lines(plan["choices"])]
    remarks = [f"broken plugin {p['name']}: {p['error']}" for p in plan["broken_plugins"]]
    remarks += [f"note: {note}" for note in plan["notes"]]
    return "\n".join([*lines, "", *remarks]).rstrip()


def _choice_lines(choices: list[dict[str, Any]]) -> list[str]:
    """One entry for all the requests that came to the same verdicts."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for choice in choices:
        entry = (
            f"{choice['op']:<11}{choice['format'] or '':<7}{choice['backend']}: {choice['why']}",
            *(f"not {r['backend']}: {'; '.join(r['reasons'])}" for r in choice["rejected"]),
        )
        groups.setdefault(entry, []).extend(choice["layers"])
    lines = []
    for (title, *rejections), layers in groups.items():
        kinds = Counter(re.sub(r"^layers\.\d+\.", "", layer) for layer in layers)
        served = [f"{count} x {kind}" for kind, count in kinds.items()]
        lines += [title, *(" " * 20 + detail for detail in served + rejections)]
    return lines

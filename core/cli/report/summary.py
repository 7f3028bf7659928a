"""A report in a few lines, for whoever made it and for whoever gets it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from core.cli.report.facts import code_of
from core.cli.report.file import Contents
from core.cli.report.pool import PASSED, SKIPPED, UNFINISHED
from core.discovery import builtin
from core.discovery.plugins import Plugin

Entry = dict[str, Any]


def has_passed(report: Contents) -> bool:
    return (
        all(check["outcome"] == PASSED for check in report["checks"])
        and not any(plugin["error"] for plugin in report["plugins"])
        and not report["faults"]
    )


def summary(report: Contents) -> Iterator[str]:
    yield f"{report['card']}: {_versions(report)}"
    if report["rehearsal"]:
        yield "This is a rehearsal on another GPU. It has no timings and no draw."
    for (op, backend), checks in _grouped(report["checks"], "op", "backend").items():
        yield from _outcome(f"{op:<11}{backend:<23}", checks)
    for entry in report["not_tried"]:
        yield f"{entry['op']:<11}{entry['backend']:<23} not tried: {'; '.join(entry['reasons'])}"
    for plugin in report["plugins"]:
        if plugin["error"]:
            yield f"broken plugin {plugin['name']}: {plugin['error']}"
    yield from _timings(report)
    for fault in report["faults"]:
        yield f"FAILED in {fault['during']}: {fault['message']}"
    if draw := report["draw"]:
        yield f"The draw has {len(draw['plans'])} plans of {draw['identity']['backend']}."
    elif report["complete"] and not report["rehearsal"]:
        yield "There is no draw, which takes a winning backend that has tactics and has passed."
    parts = ", ".join(f"{part} {seconds:.0f} s" for part, seconds in report["seconds"].items())
    yield f"{'Done' if report['complete'] else 'This report is incomplete'}: {parts}."


def conclusions(report: Contents, plugins: Sequence[Plugin]) -> Iterator[str]:
    """Which of the backends that are installed here have earned the report's architecture."""
    if report["rehearsal"]:
        return
    arch, checks = report["arch"], _grouped(report["checks"], "op", "backend")
    codes = {plugin["name"]: plugin["code"] for plugin in report["plugins"]}
    faulted = {fault["during"].split()[-1] for fault in report["faults"]}
    for plugin in (plugin for plugin in plugins if plugin.name != builtin.NAME):
        is_same = codes.get(plugin.name) == code_of(plugin)
        caveat = "" if is_same else ", but the plugin installed here has other code"
        for offer in (offer for offer in plugin.offers if offer.name not in faulted):
            outcomes = {check["outcome"] for check in checks.get((offer.op, offer.name), ())}
            if outcomes == {PASSED} and arch not in offer.backend.tested_on:
                yield f"{offer.name} ({offer.op}) may add {arch} to tested_on{caveat}"


def _versions(report: Contents) -> str:
    return ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)


def _outcome(title: str, checks: Sequence[Entry]) -> Iterator[str]:
    passed = sum(check["outcome"] == PASSED for check in checks)
    failures = [check for check in checks if check["outcome"] not in (PASSED, SKIPPED)]
    failures.sort(key=lambda check: check["outcome"] == UNFINISHED)
    is_at_fault = bool(failures) and failures[0]["outcome"] != UNFINISHED
    word = "FAILED" if is_at_fault else "passed" if passed == len(checks) else "incomplete"
    yield f"{title} {word}: {passed} of {len(checks)} checks passed"
    for check in failures[:1]:  # The file has the others, which often have the same cause.
        yield f"  {check['request']}\n    {check['message']}"


def _timings(report: Contents) -> Iterator[str]:
    if ceilings := report["ceilings"]:
        yield (
            f"Roofline: {ceilings['bytes_per_s'] / 1e9:.0f} GB/s, "
            f"and {ceilings['flops'] / 1e12:.3g} TFLOP/s in {ceilings['dtype']}"
        )
    layers = _grouped(report["timings"], "op", "backend", "format")
    for (op, backend, weights), steps in layers.items():
        yield f"{op:<11}{backend:<23} {weights or '':<10}{'; '.join(map(_time, steps))}"


def _time(timed: Entry) -> str:
    share = "" if timed["roofline"] is None else f" ({timed['roofline']:.0%})"
    return f"{timed['step']}: {timed['microseconds']:.0f} us{share}"


def _grouped(entries: Sequence[Entry], *keys: str) -> dict[tuple[Any, ...], list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[tuple(entry[key] for key in keys)].append(entry)
    return groups

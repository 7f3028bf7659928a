"""A run as one SVG, with a row for each figure. Its colours suit both light and dark pages."""

from html import escape

from benchmarks.suite.figure import Figure
from benchmarks.suite.results import Results
from core import ArchfitError

_INK, _MET, _MISSED = "#767e89", "#2f81f7", "#d9730d"
_WIDTH, _TOP, _ROW = 960, 56, 22
_LEFT, _TO_THE_BAR = 380, 150
_LONGEST = 2.0  # times the bar
_TO_SCALE = ("share", "x", "s")
"""The other units count faults and leaks, which are just a dot: a length would mean nothing."""


def chart(results: Results) -> str:
    if not (figures := sorted(results.figures.values(), key=lambda f: f.unit not in _TO_SCALE)):
        raise ArchfitError("the run has no figures to draw")
    if failed := [name for name, section in results.sections.items() if section.error]:
        raise ArchfitError(f"{', '.join(failed)} failed, so the chart would leave figures out")
    bottom, line = _TOP + _ROW * len(figures), _LEFT + _TO_THE_BAR
    title = f"{results.card['name']}: each figure over its bar, up to twice. Longer is better."
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 8}" role="img" '
        f'font-family="sans-serif" font-size="13" fill="{_INK}">',
        f'<text x="{_WIDTH // 2}" y="18" text-anchor="middle" font-weight="bold">'
        f"{escape(title)}</text>",
        *(_row(figure, _TOP + _ROW * nth) for nth, figure in enumerate(figures)),
        f'<path d="M{line} {_TOP - 6}V{bottom}" stroke="{_INK}"/>',
        f'<text x="{line}" y="{_TOP - 12}" text-anchor="middle">the bar</text>',
        "</svg>\n",
    ])  # fmt: skip


def _row(figure: Figure, top: int) -> str:
    if figure.unit in _TO_SCALE:
        length = _TO_THE_BAR * _over_the_bar(figure)
        mark = f'rect x="{_LEFT}" y="{top}" width="{length:.1f}" height="15"'
    else:
        mark = f'circle cx="{_LEFT + _TO_THE_BAR}" cy="{top + 8}" r="6"'
    words = f"{figure.show(figure.value)}, bar {figure.show(figure.bar)}"
    return (
        f'<text x="{_LEFT - 10}" y="{top + 12}" text-anchor="end">{escape(figure.name)}</text>'
        f'<{mark} fill="{_MET if figure.meets_bar else _MISSED}"/>'
        f'<text x="{_LEFT + _TO_THE_BAR * _LONGEST + 10:.0f}" y="{top + 12}">'
        f"{escape(words)}{'' if figure.meets_bar else ': missed'}</text>"
    )


def _over_the_bar(figure: Figure) -> float:
    """Inverted where lower is better, so that 1 or more always meets it."""
    more, less = figure.value, figure.bar
    if not figure.higher_is_better:
        more, less = less, more
    return max(0, min(more / less, _LONGEST)) if less else _LONGEST

"""Plot the ratios in a file that `--json` wrote, with a panel for each model.

python -m benchmarks.end_to_end.versus_vllm.chart docs/vllm.json docs/vllm.svg
"""

import json
from pathlib import Path
from typing import Any

from benchmarks.common.chart import BLUE, GREY, ROW_INCHES, svg_of
from benchmarks.common.script import new_parser, run_script
from benchmarks.end_to_end.versus_vllm.contest import Rates


def chart(rates: Rates) -> str:
    cells = list(dict.fromkeys(cell for of_model in rates.values() for cell in of_model))
    highest = max(ours / theirs for each in rates.values() for ours, theirs in each.values())

    def draw(canvas: Any) -> None:
        canvas.suptitle("archfit's tokens/s over vLLM's", fontweight="bold")
        grid = canvas.subplots(1, len(rates), sharey=True, squeeze=False)
        for axes, (model, measured) in zip(grid.flat, rates.items(), strict=True):
            ratios = [ours / theirs for ours, theirs in measured.values()]
            bars = axes.barh(list(map(cells.index, measured)), ratios, height=0.65, color=BLUE)
            axes.bar_label(bars, fmt="%.2f", padding=4)
            axes.axvline(1, color=GREY, linewidth=0.8)
            axes.set_title(model, fontsize="small")
            axes.set(xlim=(0, 1.25 * highest), ylim=(len(cells) - 0.5, -0.5))
            axes.set_xticks([1], ["vLLM"])
            axes.set_yticks(range(len(cells)), cells)

    return svg_of(draw, ROW_INCHES * (len(cells) + 4))


def main(rates: Path, svg: Path) -> None:
    svg.write_text(chart(json.loads(rates.read_bytes())), encoding="utf-8")


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("rates", type=Path)
    parser.add_argument("svg", type=Path)
    run_script(main, parser)

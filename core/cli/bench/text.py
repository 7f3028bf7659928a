"""Replies to real prompts. Only those show how many drafts a model accepts."""

import contextlib
import re
from pathlib import Path
from typing import Any

from core.checkpoint.files import decode_text
from core.cli.bench.loaded import Loaded
from core.cli.bench.measure import FORMAT_VERSION
from core.cli.bench.timeline import Timeline, medians
from core.engine.prompts import PromptReader
from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.errors import ArchfitError, require_count, summarize
from core.models.layers import Model
from core.selection.selection import Selection
from core.text.tokenizer import Tokenizer
from core.text.tool_calling import ToolCalling


def measure_text(
    selection: Selection, file: Path, output_tokens: int, repeats: int
) -> dict[str, Any]:
    """Each figure is the median over `repeats` greedy runs, after one reply that compiles."""
    if (model := selection.model) is None:
        raise ArchfitError("a benchmark needs a model")
    require_count("repeats", repeats)
    require_count("output_tokens", output_tokens, least=2)
    prompts, stops = _read_prompts(file, model, output_tokens)
    # What a model writes after the end of its reply tends to repeat, and is easy to draft.
    params = SamplingParams(stop_token_ids=stops)

    def run(prompts: list[list[int]]) -> dict[str, float]:
        sequences = [Sequence(prompt[:], len(prompt) + output_tokens, params) for prompt in prompts]
        timeline = Timeline.of_run(loaded, sequences)
        if problem := next((each.problem for each in sequences if each.problem), None):
            raise ArchfitError(f"a reply failed: {problem}")
        return {
            "time_s": timeline.seconds,
            "generated_tokens": timeline.generated_tokens,
            "output_tokens_per_s": timeline.generated_tokens / timeline.seconds,
            **timeline.draft_figures(timeline.decodes),
        }

    loaded = Loaded.start(selection, model, real_weights=True)
    with contextlib.closing(loaded.engine):
        run(prompts[:1])
        figures = medians(run(prompts) for _ in range(repeats))
    return {
        "format_version": FORMAT_VERSION,
        "mode": "text",
        "weights": "real",
        "synthetic_acceptance": None,
        "requests": len(prompts),
        "output_tokens": output_tokens,
        "concurrency": min(len(prompts), selection.memory.max_batch),
        **figures,
        "plan": selection.to_dict(),
    }


def _read_prompts(file: Path, model: Model, room: int) -> tuple[list[list[int]], frozenset[int]]:
    """Return the tokens of each line that is not blank, and the tokens that end a reply."""
    try:
        lines = re.split(r"\r\n?|\n", decode_text(file.read_bytes(), file))
    except OSError as error:
        raise ArchfitError(f"the prompts in {file} cannot be read: {summarize(error)}") from error
    if not any(map(str.strip, lines)):
        raise ArchfitError(f"{file} has no prompts")
    with contextlib.closing(Tokenizer(model.repository)) as tokenizer:
        tokenizer.wait()
        reader = PromptReader(tokenizer, model, ToolCalling(tokenizer, model.tool_syntaxes))
        prompts = [
            reader.tokens(
                [{"role": "user", "content": line}] if tokenizer.chat_template else line,
                room,
                f"line {number} of {file}",
            )
            for number, line in enumerate(lines, 1)
            if line.strip()
        ]
        return prompts, tokenizer.stop_tokens

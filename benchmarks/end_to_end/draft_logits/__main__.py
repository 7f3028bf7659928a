"""The command line: write the checkpoints and their scripts, and gather what vLLM computes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.common.checks import relative_error
from benchmarks.common.context import ROOT
from benchmarks.common.script import new_parser, run_script
from benchmarks.end_to_end import draft_logits
from benchmarks.end_to_end.draft_logits.checkpoint import CONFIGS, RandomModel
from benchmarks.end_to_end.draft_logits.scripts import DRAFTS, logits_of, write_scripts
from benchmarks.end_to_end.versus_vllm.vllm_config import environment
from core import ArchfitError

THEIR_SIDE = f"{draft_logits.__name__}.vllm_side"

_LOGITS = "draft_logits.out"
_SETTINGS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def main(out: Path, vllm_python: str, vllm_path: Path | None) -> int:
    models = {name: RandomModel(config) for name, config in CONFIGS.items()}
    logits, facts, is_far = {}, {}, False
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        digests = {name: model.save(Path(scratch, name)) for name, model in models.items()}
        engines = {
            name: stack.enter_context(_vllm(Path(scratch, name), vllm_python, vllm_path))
            for name in models
        }
        scripts = {name: write_scripts(model) for name, model in models.items()}
        for name, model in models.items():
            expected = logits_of(model, scripts[name])
            floor = relative_error(logits_of(model.in_bfloat16(), scripts[name]), expected)
            engines[name].communicate(json.dumps(scripts[name]).encode())
            if engines[name].returncode:
                raise ArchfitError(f"vLLM failed on the {name} checkpoint; its log is above")
            with safe_open(Path(scratch, name, _LOGITS), "pt") as file:
                logits[name], source = file.get_tensor("logits"), file.metadata()["source"]
            facts[name] = {
                "source": source,
                "weights_sha256": digests[name],
                "bf16_floor": floor,
                "scripts": scripts[name],
            }
            save_file(logits, out, {key: json.dumps(value) for key, value in facts.items()})
            error = relative_error(logits[name].float(), expected)
            print(f"{name}: the floor is {floor:.4f}, and {source} is {error:.4f} from float32")
            is_far |= not error < 2 * floor
    return int(is_far)


@contextlib.contextmanager
def _vllm(checkpoint: Path, python: str, path: Path | None) -> Iterator["subprocess.Popen[bytes]"]:
    command = [python, "-m", THEIR_SIDE, str(checkpoint), str(DRAFTS), str(checkpoint / _LOGITS)]
    variables = os.environ | environment(path) | _SETTINGS
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


if __name__ == "__main__":
    parser = new_parser(draft_logits.__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the file to write")
    add("--vllm-python", default=sys.executable, help="an interpreter that has vLLM")
    add("--vllm-path", type=Path, help="a folder of packages, as PYTHONPATH for vLLM alone")
    run_script(main, parser)

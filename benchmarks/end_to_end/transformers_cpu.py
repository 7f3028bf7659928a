"""Compare archfit with transformers on a CPU in float32: logits, greedy tokens and speed.

python -m benchmarks.end_to_end.transformers_cpu [MODEL]
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import core
from benchmarks.common.checks import require_close
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import medians, time_calls
from core.device import resolve_device

QUESTION = "Explain, step by step, how a GPU multiplies two large matrices."
NEW_TOKENS = 64
ROUNDS = 5
TOLERANCE = 1e-4


def main(model: str) -> None:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = prompt["input_ids"][0]
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    llm = core.LLM(model, device="cpu", dtype="float32")

    def theirs() -> list[int]:
        out = oracle.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        return list(out[0, len(ids) :].tolist())

    def ours() -> list[int]:
        return llm.generate([chat], NEW_TOKENS)[0].token_ids

    tokens = theirs()
    if ours() != tokens:
        raise core.ArchfitError("archfit and transformers generated different greedy tokens")
    whole = [*ids.tolist(), *tokens]
    with torch.no_grad():
        expected = oracle(torch.tensor([whole])).logits[0]
    error = require_close("archfit", llm.logits(whole), expected, TOLERANCE)
    print(f"{model}, {len(ids)} tokens in and {len(tokens)} out, {torch.get_num_threads()} threads")
    print(f"logits differ by {error:.1e} (relative L2), and the greedy tokens are the same")

    samples = time_calls([[ours], [theirs]], resolve_device("cpu")[0], "eager", rounds=ROUNDS)
    our_time, their_time = medians(samples)
    print(
        f"archfit {len(tokens) / our_time:.1f} tokens/s, "
        f"transformers {len(tokens) / their_time:.1f} tokens/s: {their_time / our_time:.2f}x"
    )


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    run_script(main, parser)

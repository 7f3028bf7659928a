"""Compare archfit with transformers on a CPU in float32: logits, greedy tokens and speed.

python benchmarks/against_transformers.py [MODEL]
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import core

QUESTION = "Explain, step by step, how a GPU multiplies two large matrices."
NEW_TOKENS = 64
ROUNDS = 5


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> int:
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
    same = ours() == tokens
    whole = [*ids.tolist(), *tokens]
    with torch.no_grad():
        expected = oracle(torch.tensor([whole])).logits[0]
    error = float((llm.logits(whole) - expected).norm() / expected.norm())
    print(f"{model}, {len(ids)} tokens in and {len(tokens)} out, {torch.get_num_threads()} threads")
    print(f"logits differ by {error:.1e} (relative L2); same greedy tokens: {same}")

    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]  # in turns, for fairness
    our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"archfit {len(tokens) / our_time:.1f} tokens/s, "
        f"transformers {len(tokens) / their_time:.1f} tokens/s: {their_time / our_time:.2f}x"
    )
    return 0 if same and error < 1e-4 and our_time <= their_time else 1


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

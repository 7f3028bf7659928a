"""A benchmark's figures as the rows of a table."""

from typing import Any


def decode_rows(result: dict[str, Any]) -> dict[str, str]:
    moved = result["bytes_per_step"] / result["time_per_token_s"]
    return {
        "output": f"{result['output_tokens_per_s']:.1f} tokens/s, prefill included",
        "first token": f"{result['time_to_first_token_s'] * 1e3:.1f} ms",
        "decode": f"{result['decode_tokens_per_s']:.1f} tokens/s at batch {result['decode_batch']}",
        "per token": f"{result['time_per_token_s'] * 1e3:.3f} ms",
        "roofline": f"{result['roofline_share']:.1%}: "
        f"{moved / 1e9:.0f} of {result['read_bytes_per_s'] / 1e9:.0f} GB/s",
    }


def throughput_rows(result: dict[str, Any]) -> dict[str, str]:
    return {
        "served": f"in {result['time_s']:.3f} s, {result['concurrency']} at a time: "
        f"{result['requests_per_s']:.2f} requests/s",
        "output": f"{result['output_tokens_per_s']:.1f} tokens/s",
        "total": f"{result['total_tokens_per_s']:.1f} tokens/s, prompts included",
    }


def serving_rows(result: dict[str, Any]) -> dict[str, str]:
    rate, bandwidth = result["matmul_flops_per_s"], result["read_bytes_per_s"]
    return {
        **throughput_rows(result),
        "roofline": f"{result['roofline_share']:.1%}: "
        f"prefill {result['prefill_flops'] / rate:.3f} s at {rate / 1e12:.1f} TFLOP/s, "
        f"decode {result['decode_bytes'] / bandwidth:.3f} s at {bandwidth / 1e9:.0f} GB/s",
    }


def text_rows(result: dict[str, Any]) -> dict[str, str]:
    return {
        "work": f"{result['requests']} prompts, {result['concurrency']} at a time, real weights",
        "output": f"{result['generated_tokens']} tokens in {result['time_s']:.3f} s: "
        f"{result['output_tokens_per_s']:.1f} tokens/s, prefill included",
    }


def draft_rows(result: dict[str, Any]) -> dict[str, str]:
    drafted, accepted = result["drafted_tokens"], result["accepted_tokens"]
    if (rate := result["synthetic_acceptance"]) is not None:
        source = f"synthetic: each draft is right with a probability of {rate:g}"
    elif result["mode"] == "text":
        source = "measured on these prompts"
    else:
        source = "that of random prompts, which says nothing of real text; see --prompts"
    return {
        "drafts": f"{accepted} of {drafted} accepted ({accepted / (drafted or 1):.1%})",
        "per step": f"{result['drafts_per_step']:.2f} drafts and "
        f"{result['tokens_per_step']:.2f} tokens for each sequence",
        "acceptance": source,
    }

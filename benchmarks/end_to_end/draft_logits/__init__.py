"""Record the logits of vLLM's MTP drafts, which tests/test_draft_logits.py compares ours with.

    python -m benchmarks.end_to_end.draft_logits OUT.safetensors --vllm-python PYTHON

A miswired draft head changes no token, and is merely never accepted. So only its logits show it.

vLLM's engine runs two tiny random Qwen3.5 checkpoints, dense and MoE, in bfloat16 on a GPU. Random
drafts would never be accepted, so both the samples and the drafts follow a script, in which steps
accept from none to all of their drafts. The file holds the scripts, the logits, and the noise
floor: the relative error of transformers' layers in bfloat16 on a CPU, against float32.

It is written for vLLM 0.25.1. The exit status is 1 if vLLM is twice the floor from those layers.
"""

"""archfit beside vLLM on one card, on the same requests, with random weights.

    python -m benchmarks.end_to_end.versus_vllm benchmarks/configs/Qwen3.5-4B --vllm-python PYTHON

Each engine has its server's defaults, with the prefix cache and speculation off. It runs in a
process of its own, takes and gives token ids, and is called without HTTP. All engines are loaded
at once and then take turns. So that they fit on the card, these settings are not the defaults:

- The context is just long enough for the longest request.
- vLLM gets `--cache` for its cache. archfit's memory limit is that, its weights and `--workspace`.
- Both take as many sequences as the largest batch has. For its default of 1,024 on a large card,
  vLLM needs 17 GiB of cache with Qwen3.5-4B, since it reserves recurrent state for each.

archfit chooses its step from the memory that it has, so a tight limit can make that smaller than on
an empty card. `--only prefill --batches 1 --workspace 16` avoids that, and takes little memory.
Each engine prints the settings that it has in the end.

The card must hold both engines of every config, so large models need a run each. gemma-4-26B-A4B
takes 47 GiB in each engine, and needs `--cache 9 --workspace 17` to serve at their default steps.

It is written for vLLM 0.25.1. The exit status is 1 if an engine fails.
"""

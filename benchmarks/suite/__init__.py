"""Every figure that the engine is held to, from one command.

python -m benchmarks.suite run --json OUT [--only SECTION ...]
python -m benchmarks.suite compare BEFORE AFTER
python -m benchmarks.suite merge PART ... --json OUT
python -m benchmarks.suite chart RUN --svg OUT

A section is a module of this package with a function `run(context: Context) -> Iterator[Figure]`.
It checks outputs before it times them, and raises if they are wrong. The figures that it has
yielded by then are kept. What follows a colon in a section's name is one more argument.
"""

SECTIONS = (
    "gdn_prefill",
    "gdn_decode",
    "attention",
    "decode:Qwen3.5-35B-A3B",
    "decode:Qwen3.5-27B-NVFP4",
    "decode:Llama-3.1-8B-AWQ",
    "decode:Qwen3.5-4B",  # whose engine the next ones share
    "serving",
    "soak",
    "scaling",
    "accuracy",
    "start",
    "cycles",
    "sanitizer",
)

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
    "soak",  # first, as a kernel that another section had loaded could not be found late
    "decode:Qwen3.5-4B",  # on the soak's engine, as are the next two
    "serving",
    "scaling",
    "decode:Qwen3.5-35B-A3B",
    "decode:Qwen3.5-27B-NVFP4",
    "decode:Llama-3.1-8B-AWQ",
    "gdn_prefill",
    "gdn_decode",
    "attention",
    "start",
    "cycles",
    "accuracy",
    "sanitizer",
)

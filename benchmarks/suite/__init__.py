"""Every figure that the engine is held to, from one command.

python -m benchmarks.suite run --json OUT [--only SECTION ...]
python -m benchmarks.suite compare BEFORE AFTER
python -m benchmarks.suite merge PART ... --json OUT
python -m benchmarks.suite chart RUN --svg OUT

A section is a module of this package with a function `run(context: Context) -> Iterator[Figure]`.
It checks outputs before it times them, and raises if they are wrong. The figures that it has
yielded by then are kept.
"""

SECTIONS = (
    "gdn_prefill",
    "gdn_decode",
    "attention",
    "decode",  # ends on the engine that the next ones share
    "serving",
    "soak",
    "scaling",
    "accuracy",
    "start",
    "cycles",
    "sanitizer",
)

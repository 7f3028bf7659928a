"""The benchmarks' command line, and a figure to give it."""

from benchmarks import __main__ as command_line
from benchmarks.common.figure import Figure


def main(words):
    return command_line.main(**vars(command_line.parser().parse_args(words)))


def figure(name="speed", value=0.8, **changes):
    fields = {"unit": "share", "higher_is_better": True}
    fields["configuration"] = {"batch": 1, "config": {"hidden_size": 64}}
    return Figure(name=name, value=value, **fields | changes)

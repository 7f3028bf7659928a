"""Runs scripts, each in a fork of a process that has imported libraries and nothing of ours.

A line of input is a JSON list: files for the output and the errors, the script, and its arguments.
The answer is a line with the exit status.
"""

import gc
import importlib
import json
import os
import runpy
import sys

SLOW_IMPORTS = [
    "huggingface_hub.utils",
    "pip._internal.commands.install",
    "pip._internal.commands.uninstall",
    "rich.console",
    "stevedore",
    "tokenizers",
    "torch",
    "typer",
]

for name in SLOW_IMPORTS:
    importlib.import_module(name)
gc.freeze()  # or each fork would copy every page to collect them

for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    output, errors, *sys.argv = json.loads(line)
    for stream, path in ((sys.stdout, output), (sys.stderr, errors)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    importlib.invalidate_caches()  # pip has been at work since
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()

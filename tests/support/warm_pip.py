"""pip as a script, whose build steps are forks of a Python that has imported setuptools."""

import runpy
import subprocess
import sys
import types
from pathlib import Path

from pip._internal.cli.main import main
from pip._internal.utils import subprocess as pips_subprocess

LIBRARIES = ("setuptools.build_meta", "setuptools.config._validate_pyproject")

warm_python = runpy.run_path(Path(__file__).with_name("warm_python.py"))


def start(command, **keywords):
    if command[0] == sys.executable and Path(command[1]).name == "_in_process.py":
        return warm_python["Popen"](command, LIBRARIES, **keywords)
    return subprocess.Popen(command, **keywords)


pips_subprocess.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": start})
sys.exit(main())

"""`pip install`, done by uv, which takes a third of the time to unpack CUDA's libraries.

uv does not read pip's configuration, so this tells it where pip would look for packages.
"""

import ast
import importlib.util
import os
import subprocess
import sys

PIP = [sys.executable, "-m", "pip"]
VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "constraint": "UV_CONSTRAINT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_INDEX_URL",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}


def pip_settings() -> dict[str, str]:
    """As uv's variables. As in pip, a later section overrides an earlier one."""
    listing = subprocess.check_output([*PIP, "config", "list"], text=True)
    given = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {}
    for section in ("global", "install", ":env:"):
        for name, variable in VARIABLES.items():
            if (value := given.get(f"{section}.{name}")) is not None:
                separator = "," if name == "find-links" else " "
                settings[variable] = separator.join(ast.literal_eval(value).split())
    return settings


if __name__ == "__main__":
    if importlib.util.find_spec("uv") is None:
        subprocess.run([*PIP, "install", "uv"], check=True)
    as_pip = ["--index-strategy", "unsafe-best-match"]  # the best release in any of the indexes
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, *as_pip]
    sys.exit(subprocess.call([*command, *sys.argv[1:]], env=pip_settings() | os.environ))

"""The entry point of `archfit`. It imports nothing heavy until it has guarded Ctrl-C."""

import os
import signal

_INTERRUPTED = 130


def main() -> None:
    # A KeyboardInterrupt inside an extension's import can come out as any other error, so during
    # the imports Ctrl-C exits at once.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        from core.cli.app import run
    finally:
        signal.signal(signal.SIGINT, handler)
    run()

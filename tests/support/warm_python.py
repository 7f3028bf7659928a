"""Starting Python without the seconds that importing torch or transformers takes.

A server imports those libraries once, and nothing of ours. Each process is a fork of it that the
caller adopts, so it can be watched, killed and waited for like any other child. As a script, this
file is that server. It takes Linux, and elsewhere every process starts afresh.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time

TORCH = ("torch", "attrs", "cuda.bindings.nvrtc", "pluggy", "psutil", "rich.console")
TRITON = (
    *TORCH,
    "triton.experimental.gluon",
    "triton.runtime.cache:triton_key",  # a function to call, which hashes the whole compiler
)
TOKENIZERS = (
    "no torch",  # as in the tokenizer's own process
    "jinja2.sandbox",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
)

_READ_LATER = ("ARCHFIT_", "PYTEST_", "TMPDIR")
"""Variables that no library reads when it is imported. Any other change takes another server."""

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_REQUEST = 2**17

_servers = {}
_lock = threading.Lock()
_owner = os.getpid()


class Popen(subprocess.Popen):
    """For a command of the form `python [-P] script arguments`."""

    def __init__(self, command, libraries, **keywords):
        self._libraries, self._new_session = libraries, keywords.get("start_new_session", False)
        super().__init__(command, **keywords)

    def _execute_child(self, *given):
        if sys.platform != "linux" or os.getpid() != _owner:  # only an ancestor can adopt
            super()._execute_child(*given)
            return
        command, (folder, environment), pipes = given[0], given[5:7], given[10:16]
        python, *arguments = map(str, command)
        request = {
            "arguments": arguments,
            "folder": str(folder or os.getcwd()),
            "environment": dict(environment or os.environ),
            "new_session": self._new_session,
        }
        ends = (pipes[0], pipes[3], pipes[5])
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        with _lock:
            server = _server(python, self._libraries, request["environment"])
            with _adopting():
                socket.send_fds(server, [json.dumps(request).encode()], streams)
                self.pid = int(server.recv(32))
        self._child_created = True
        self._close_pipe_fds(*pipes)


def output_of(command, libraries, **keywords):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Popen(command, libraries, **pipes, **keywords) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, output[-3000:] + errors[-3000:]
    return output


def compiling(command):
    """The output of a script of the tests, which has Triton's compiler and not its interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return output_of(command, TRITON, env=environment)


def close(python):
    """Ends the servers of that interpreter. Any other ends with this process."""
    for key in [key for key in _servers if key[0] == str(python)]:
        process, channel = _servers.pop(key)
        with process, channel:
            process.kill()


def _server(python, libraries, environment):
    lasting = {name: v for name, v in environment.items() if not name.startswith(_READ_LATER)}
    if (key := (python, libraries, frozenset(lasting.items()))) not in _servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [python, "-P", __file__, str(theirs.fileno()), *libraries],
                env=lasting,
                stdin=subprocess.PIPE,  # its forks inherit what it found out about its streams
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        assert ours.recv(32) == b"ready", process.communicate()[0].decode()
        _servers[key] = process, ours
    return _servers[key][1]


@contextlib.contextmanager
def _adopting():
    """Meanwhile, a descendant whose parent ends becomes this process's child."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _serve(channel, libraries):
    """Returns only in a fork, with its request and its three streams."""
    gc.disable()
    for name in libraries:
        if name.startswith("no "):
            sys.modules[name.removeprefix("no ")] = None
        elif ":" in name:
            pkgutil.resolve_name(name)()
        else:
            importlib.import_module(name)
    gc.freeze()  # or each fork would copy every page to collect them
    gc.enable()
    channel.send(b"ready")
    while True:
        request, streams, *_ = socket.recv_fds(channel, _LONGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        reader, writer = os.pipe()
        if not (middle := os.fork()):
            middle = os.getpid()
            if child := os.fork():
                os.write(writer, str(child).encode())
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            os.close(reader)
            os.close(writer)
            return json.loads(request), streams
        os.waitpid(middle, 0)
        channel.send(os.read(reader, 32))
        for descriptor in (reader, writer, *streams):
            os.close(descriptor)


def _become(streams, arguments, folder, environment, new_session):
    if new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.update(environment)
    tempfile.tempdir = None
    importlib.invalidate_caches()  # packages may have been installed since
    if arguments[0] == "-P":
        del arguments[0]
    else:
        sys.path.insert(0, os.path.dirname(arguments[0]))
    sys.argv = arguments
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    # This ends as Python does, but for taking the libraries apart, which copies all their pages.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        request, streams = _serve(channel, sys.argv[2:])
    _become(streams, **request)

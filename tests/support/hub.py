"""A mock of the Hugging Face hub on the loopback address, with one model."""

import hashlib
import json
import re
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

MODEL = "some/model"
DROP = "drop the connection"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.asked = {}, {}, []
        self.faults = {}
        """A file's name -> a status, or DROP."""

        self.is_mirror = False
        """A mirror's 404 does not say what is missing."""

    def push(self, folder, ref="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs[ref] = commit = hashlib.sha1(repr((self.refs, files)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def squash(self):
        self.commits = {commit: self.commits[commit] for commit in self.refs.values()}

    def unplug(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        listing = re.fullmatch(rf"/api/models/{MODEL}/tree/(\w+)\?.*", self.path)
        file = re.fullmatch(rf"/{MODEL}/resolve/([\w.]+)/(.+)", self.path)
        if not (found := listing or file):
            return self._missing("RepoNotFound")
        if (commit := hub.refs.get(found[1], found[1])) not in hub.commits:
            return self._missing("RevisionNotFound")
        files = hub.commits[commit]
        if listing:
            entries = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in files]
            return self._send(200, {}, json.dumps(entries).encode())
        hub.asked.append(name := file[2])
        if fault := hub.faults.get(name):
            return None if fault == DROP else self._send(fault, {})
        if name not in files:
            return self._missing("EntryNotFound", {"X-Repo-Commit": commit})
        etag = hashlib.sha1(files[name]).hexdigest()
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_HEAD = do_GET

    def _missing(self, code, headers=None):
        self._send(404, {} if self.server.is_mirror else {"X-Error-Code": code} | (headers or {}))

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client talks to it alone, keeps an empty cache, and retries without waiting."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    hurried = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", hurried)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.unplug()

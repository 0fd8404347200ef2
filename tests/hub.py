"""A hub that takes uploads, as a mock on loopback."""

import base64
import contextlib
import http.server
import json
import os
import re
import socket
import threading
from unittest import mock

WRITER, READER = "hf_writer", "hf_reader"
_COMMIT = "a" * 40


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files, self.is_private, self.commits = {}, {}, []  # the first two by repository
        self.takes_commits = True
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def download(self, repository, folder):
        for name, content in self.files[repository].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


@contextlib.contextmanager
def logged_in(endpoint, token):
    """In this process, the hub is the mock, and no other host is looked up."""
    resolve = socket.getaddrinfo

    def on_loopback(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost"), host
        return resolve(host, *args, **kwargs)

    constants = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_TOKEN_PATH": os.devnull,
    }
    with (
        mock.patch.multiple("huggingface_hub.constants", **constants),
        mock.patch.dict(os.environ, HF_TOKEN=token),
        mock.patch("socket.getaddrinfo", on_loopback),
    ):
        yield


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        status, answer = self._answer(hub, self.path.partition("?")[0], body)
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", len(content := json.dumps(answer).encode()))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST

    def _answer(self, hub, path, body):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/api/validate-yaml":
            return 200, {}
        if not (call := re.fullmatch(r"/api/(?:repos/(create)|models/([^/]+/[^/]+)/([\w-]+).*)", path)):
            return 404, {}
        if token != WRITER and not (token == READER and call[1]):  # as the hub answers of a repository that exists
            return 401 if token != READER else 403, {"error": "no access"}
        if call[1]:
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'someone'}/{asked['name']}"
            hub.files.setdefault(name, {})
            hub.is_private.setdefault(name, asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": f"{hub.endpoint}/{name}"}
        files = hub.files[call[2]]
        if call[3] == "tree":
            return 200, [{"type": "file", "path": name, "size": len(files[name]), "oid": _COMMIT} for name in files]
        if call[3] == "preupload":
            asked = json.loads(body)["files"]
            return 200, {
                "files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in asked]
            }
        if call[3] == "commit":
            return self._commit(hub, call[2], map(json.loads, body.splitlines()))
        return 200, {}

    def _commit(self, hub, name, lines):
        if not hub.takes_commits:
            return 400, {"error": "out of storage"}
        for line in lines:
            if line["key"] == "header":
                hub.commits.append(line["value"]["summary"])
            elif line["key"] == "file":
                hub.files[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            else:
                del hub.files[name][line["value"]["path"]]
        return 200, {"commitUrl": f"{hub.endpoint}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}

    def log_message(self, *_):
        pass

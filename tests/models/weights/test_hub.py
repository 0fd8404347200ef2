"""A hub that refuses or fails, as a mock on loopback."""

import hashlib
import http.server
import socket
import threading
import time

import pytest
import torch
from huggingface_hub import HfApi

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.tokenizer import load_tokenizer
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.models.weights.loading import Pretrained

NAME, TIMEOUT_SECONDS = "someone/model", 0.5


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        fault = self.server.faults.get(path.name, self.server.faults.get("*"))
        if fault == "silence":
            time.sleep(2 * TIMEOUT_SECONDS)
            return None
        content = path.read_bytes() if path.is_file() and not fault else b""
        self.send_response(fault or (200 if content else 404))
        if fault == 403 or not (fault or content):
            self.send_header("X-Error-Code", "GatedRepo" if fault else "EntryNotFound")
        etag = hashlib.sha1(content).hexdigest()
        for header in {"X-Repo-Commit": "a" * 40, "ETag": etag, "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")


@pytest.fixture
def faults(monkeypatch, checkpoints, tmp_path):
    """What the hub answers in place of a file, by its name."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *args: resolve(host, *args) if host == "127.0.0.1" else pytest.fail(host)
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder, hub.faults = checkpoints[False], {}
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": TIMEOUT_SECONDS,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", TIMEOUT_SECONDS, raising=False)
        monkeypatch.setattr("huggingface_hub.utils._http.time", type("NoWait", (), {"sleep": lambda _: None}))
        # transformers keeps its first client, and that one's endpoint, for the life of the process.
        for module in ("utils.hub", "tokenization_utils_base"):
            monkeypatch.setattr(f"transformers.{module}.hf_api", lambda: HfApi(endpoint), raising=False)
        yield hub.faults
        hub.shutdown()


def test_a_gated_model_says_how_to_get_access(faults):
    faults["*"] = 403
    with pytest.raises(FlashPipeError, match=r"is gated.*huggingface\.co/someone/model .*hf auth login"):
        Pretrained(NAME)


def load():
    pretrained = Pretrained(NAME)
    pretrained.load_into(pretrained.empty_model(), torch.device("cpu"))
    return load_tokenizer(NAME)


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        ("generation_config.json", 503),
        ("generation_config.json", "silence"),
        ("model.safetensors.index.json", 503),
        ("tokenizer_config.json", 503),
        ("chat_template.jinja", 503),
    ],
)
@pytest.mark.sample(2)
def test_a_hub_that_fails_is_not_taken_to_lack_the_file(file, fault, faults):
    faults[file] = fault
    with pytest.raises(FlashPipeError, match=f"hub gave no answer about {file}"):
        load()
    faults.clear()
    assert load().eos_token == "</s>"


def test_a_mirror_s_plain_404_means_that_the_file_is_absent(faults):
    faults.update({"chat_template.jinja": 404, "generation_config.json": 404})
    assert load().eos_token == "</s>"


@pytest.mark.parametrize("also_cached", ["nothing", "model.safetensors.index.json"])
def test_offline_a_model_whose_weights_are_not_cached_is_refused_by_that_name(also_cached, faults, monkeypatch):
    Pretrained(NAME)
    find_file(NAME, also_cached)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(FlashPipeError, match="offline mode, as HF_HUB_OFFLINE is set, and the cache lacks its weights"):
        Pretrained(NAME).require_weights()

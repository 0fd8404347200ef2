import http.server
import socket
import threading

import pytest
from huggingface_hub import HfApi

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.loading import Pretrained


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    do_GET = do_HEAD


def test_a_gated_model_says_how_to_get_access(monkeypatch, tmp_path):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *args: resolve(host, *args) if host == "127.0.0.1" else pytest.fail(host)
    )
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": url, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        # transformers keeps its first client, and that one's endpoint, for the life of the process.
        monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: HfApi(endpoint), raising=False)
        try:
            with pytest.raises(FlashPipeError, match=r"is gated.*huggingface\.co/someone/model .*hf auth login"):
                Pretrained("someone/model", cache_dir=tmp_path, token=False)
        finally:
            hub.shutdown()

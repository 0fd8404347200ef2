"""A server that answers TRL's vLLM client, and keeps the weights that it is sent. Its completions are made up."""

import contextlib
import ctypes
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import torch


class MockServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.updates = []  # each a model's weights, by name
        self.shapes = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        config = {
            "weight_transfer_config": {},
            "model_config": {"max_model_len": 64, "logprobs_mode": "processed_logprobs"},
        }
        self._answer({"data": [{"id": "mock"}], "vllm_config": config, "world_size": 1})

    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path == "/start_weight_update":
            self.server.updates.append({})
        elif self.path == "/tensor":
            values = torch.frombuffer(bytearray(body), dtype=torch.float32)
            self.server.updates[-1][self.headers["Name"]] = values.view(json.loads(self.headers["Shape"]))
        elif self.path == "/v1/completions":
            asked = json.loads(body)
            answer = {"choices": [_completion(prompt, n) for prompt in asked["prompt"] for n in range(asked["n"])]}
        self._answer(answer)

    def _answer(self, answer):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def _completion(prompt, number):
    tokens = [3 + (7 * sum(prompt) + 31 * number * place) % 90 for place in range(1, 4)] + [2]
    names = [f"token_id:{token}" for token in tokens]
    logprobs = {"tokens": names, "token_logprobs": [-4.6] * len(tokens), "top_logprobs": [{}] * len(tokens)}
    return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}


@contextlib.contextmanager
def client_without_vllm():
    """TRL's own client, but for vLLM's NCCL engine. Like that, its stand-in reads each tensor through its address."""
    from trl.generation import vllm_client, vllm_generation

    def connect(client, device):
        client.communicator = client
        client._preserved = []

    def send(iterator, trainer_args):
        client = trainer_args.group
        for name, tensor in iterator:
            values = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
            headers = {"Name": name, "Shape": json.dumps(tensor.shape)}
            client.session.post(f"{client.base_url}/tensor", values, headers=headers).raise_for_status()

    engine = {"NCCLWeightTransferEngine": SimpleNamespace(trainer_send_weights=send)}
    with (
        mock.patch.multiple(vllm_client, create=True, NCCLTrainerSendWeightsArgs=SimpleNamespace, **engine),
        mock.patch.object(vllm_client, "is_vllm_available", lambda **_: True),
        mock.patch.object(vllm_generation, "is_vllm_available", lambda **versions: not versions),
        mock.patch.object(vllm_client.VLLMClient, "init_communicator", connect),
    ):
        yield

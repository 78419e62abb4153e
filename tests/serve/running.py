"""A real `warpnet serve` process on loopback."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "hi"}]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


class Answer(NamedTuple):
    status: int
    body: Any
    headers: http.client.HTTPMessage

    @property
    def message(self):
        return self.body["error"]["message"]


class Server:
    """`rig` names the changes of `tests.serve.rigged` that the process runs with."""

    def __init__(self, scratch, models, *options, key=None, rig=None, device="cpu"):
        self.key, self.gate, self._log = key, scratch / "gate", scratch / "stderr"
        program = ["tests.serve.rigged", rig, self.gate] if rig else ["warpnet"]
        named = [f"-m{name}={folder}" for name, folder in models.items()]
        options = [*named, "--port", "0", "--device", device, "--dtype", "float32", *options]
        variables = {name: value for name, value in os.environ.items() if name != "WARPNET_API_KEY"}
        with self._log.open("w") as log:
            command = [sys.executable, "-m", *program, "serve", *options, *(["--api-key", key] if key else [])]
            self.process = subprocess.Popen(command, cwd=ROOT, stderr=log, env=variables)
        try:
            until(lambda: "serving on" in self.errors or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.errors
        except BaseException:
            self.process.kill()
            raise
        self.port = int(re.search(r"serving on http://127\.0\.0\.1:(\d+)", self.errors)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=direct)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.gate.unlink(missing_ok=True)
        self.client.close()
        self.process.terminate()
        try:
            assert self.process.wait(30) == 0, self.errors
        finally:
            self.process.kill()
        assert "Traceback" not in self.errors, self.errors

    @property
    def errors(self):
        return self._log.read_text()

    def send(self, path, body=None, headers=None, method=None):
        """Starts a request, a POST if there is a body, and gives its connection. A header of None is left out."""
        headers = {"Authorization": self.key and f"Bearer {self.key}", **(headers or {})}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, {k: v for k, v in headers.items() if v})
        return connection

    def ask(self, path, body=None, headers=None, method=None):
        return answer_of(self.send(path, body, headers, method))

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.ask("/metrics").body)
        samples = [sample for family in families for sample in family.samples if sample.name == f"warpnet_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, name, value, **labels):
        until(lambda: self.metric(name, **labels) == value)


def answer_of(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = response.headers.get_content_type() == "application/json"
    return Answer(response.status, json.loads(text) if is_json else text, response.headers)

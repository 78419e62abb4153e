"""Generation, transcription and replicas on one real cluster of this machine give what the library gives."""

import http.client
import importlib.util
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import warpnet as wn
from tests.examples.running import ROOT, run
from tests.speech import files, tiny
from tests.tasks import scripted

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra 'ray'")

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "CUDA_VISIBLE_DEVICES": ""}
ON_LOOPBACK |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # for the cluster and its drivers
HEAD = """
import sys, ray_cluster
with ray_cluster.connected(None):
    import ray
    print("Serving", ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@contextmanager
def started(*arguments):
    """A program in the examples' folder, and the last word of its line that starts with "Serving"."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | ON_LOOPBACK | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT / "examples", env=variables, **pipes) as process:
        try:
            yield process, next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            process.communicate(timeout=120)
            assert process.returncode == 0
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def address():
    with started("-c", HEAD) as (_, found):
        yield f"--address={found}"


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return wn.load(scripted.make_folder(tmp_path_factory.mktemp("parrot")), "cpu")


def rows_of(folder, key):
    import pyarrow.parquet as pq

    return pq.read_table(folder).sort_by(key).to_pylist()


def test_generation(address, parrot, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    prompts = [None, "a " * 9999, *"abcdefghij" * 8]
    pq.write_table(pa.table({"id": range(len(prompts)), "prompt": prompts}), tmp_path / "in.parquet")
    run("ray_generate.py", tmp_path / "in.parquet", tmp_path / "out", address, "-m", parrot.name, "-n4", **ON_LOOPBACK)
    null, long, *rows = rows_of(tmp_path / "out", "id")
    assert "is None" in null["error"] and "shorten it" in long["error"] and long["reply"] is None
    expected = [(each.text, each.finish_reason, None) for each in parrot.generate_batch(prompts[2:], max_new_tokens=4)]
    assert [(row["reply"], row["finish_reason"], row["error"]) for row in rows] == expected


def test_transcription(address, tmp_path):
    pytest.importorskip("av")
    clips = [files.wav(tiny.sound(1 + seed, seed)) for seed in range(3)]
    (tmp_path / "in").mkdir()
    for number, clip in enumerate([clips[0][:999], *clips]):
        (tmp_path / "in" / f"{number}.wav").write_bytes(clip)
    model = wn.load(tiny.write("whisper", tmp_path / "whisper"), "cpu")
    run("ray_transcribe.py", tmp_path / "in", tmp_path / "out", address, "-m", model.name, **ON_LOOPBACK)
    damaged, *rows = rows_of(tmp_path / "out", "path")
    assert damaged["path"].endswith("0.wav") and "is damaged" in damaged["error"]
    found = [(row["text"], row["language"], [wn.Segment(**each) for each in row["segments"]]) for row in rows]
    assert found == [(each.text, each.language, each.segments) for each in model.transcribe(clips, timestamps=True)]


def test_replicas_behind_ray_serve(address, parrot):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(prompt):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/", json.dumps({"prompt": prompt, "max_new_tokens": 4}))
            response = connection.getresponse()
            return response.status, json.load(response)

    with started("ray_serve.py", address, "-m", parrot.name, "--replicas=2", f"--port={port}") as (process, _):
        with ThreadPoolExecutor(8) as threads:
            refused, *answers = threads.map(ask, [None, *"abcdefgh"])
        process.send_signal(signal.SIGINT)
    assert refused[0] == 400 and "is None" in refused[1]["error"]
    replies = parrot.generate_batch(list("abcdefgh"), max_new_tokens=4)
    assert answers == [(200, {"text": each.text, "finish_reason": each.finish_reason}) for each in replies]

"""The server's benchmarks, at a small size on the CPU."""

import asyncio

import warpnet as wn
from benchmarks.checkpoints import served_bert
from benchmarks.parts import server
from benchmarks.serving import mixed_load
from benchmarks.serving.loopback import serving


def test_each_row(setup):
    scale = server.CPU._replace(tokens=4)
    assert server.one_embedding(setup, scale, rounds=1, turn=5).ratios["the library call"] > 0
    assert server.streaming_chats(setup, scale, warm_ups=0, rounds=1).ratios["generate_batch"] > 0
    assert server.mixed_requests(setup, scale, 400).note.endswith("20 bad, 20 abandoned; no wrong answer, no 5xx")


def test_the_mixed_load_notices_another_models_answers(setup, tmp_path):
    folders = server._prepare(setup)
    served = {"encoder": served_bert.checkpoint(tmp_path / "other", 1, 64, 2, 1000), "decoder": folders["tiny decoder"]}
    models = [wn.load(folders[name], "cpu") for name in ("tiny encoder", "tiny decoder")]
    with serving(served, "cpu", 120) as port:
        assert asyncio.run(mixed_load.run(port, *models, 1000, 40)).faults["wrong answers"] > 20

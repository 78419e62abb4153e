"""A model changes device under load, and no request notices."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from numpy.testing import assert_allclose

from tests.serve.running import Server, answer_of, until
from tests.serve.test_access import first_news


def move(server, model, device):
    return server.ask("/dashboard/move", {"model": model, "device": device})


def embeds_rightly(server, library):
    vector = server.client.embeddings.create(model="bert", input="the cat sat").data[0].embedding
    assert_allclose(vector, library["bert"].embed("the cat sat"), atol=1e-4)


def streams_rightly(server, library):
    chunks = server.client.completions.create(model="parrot", prompt="l", max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "ml" * 10


@pytest.mark.parametrize(
    ("name", "check", "rig"),
    [
        ("bert", embeds_rightly, "emulated"),
        ("parrot", streams_rightly, "twin"),
        pytest.param("bert", embeds_rightly, None, marks=pytest.mark.gpu),
        pytest.param("parrot", streams_rightly, None, marks=pytest.mark.gpu),
    ],
)
def test_moves_drop_no_request(tmp_path, paths, library, name, check, rig):
    done, checked = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            checked.append(check(server, library))

    with Server(tmp_path, {name: paths[name]}, rig=rig) as server, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for device in ("cuda:0", "cpu", "cuda:0", "cpu"):
                assert move(server, name, device).body["device"] == server.client.models.retrieve(name).device == device
                until(lambda enough=len(checked) + 6: len(checked) > enough)  # noqa: B008
        finally:
            done.set()
        for client in clients:
            client.result()
        assert server.metric("requests_total") == server.metric("requests_total", status="200") == len(checked)
        assert server.metric("generated_tokens_total") == 20 * len(checked) * (name == "parrot")


def test_a_reply_ends_where_it_began_and_the_old_copy_then_goes(tmp_path, paths, library):
    with Server(tmp_path, {"parrot": paths["parrot"]}, rig="twin") as server:
        stream = server.client.completions.create(model="parrot", prompt="l", max_tokens=190, stream=True)
        moving = server.send("/dashboard/move", {"model": "parrot", "device": "cuda:0"})
        until(lambda: server.client.models.retrieve("parrot").device == "cuda:0")
        server.gate.touch()
        assert move(server, "parrot", "cpu").status == 409
        server.gate.unlink()
        assert "".join(chunk.choices[0].text for chunk in stream) == "ml" * 95
        assert answer_of(moving).body["moving_to"] is None
        before = psutil.Process(server.process.pid).num_threads()
        for device in ("cpu", "cuda:0") * 6:
            move(server, "parrot", device)
        assert psutil.Process(server.process.pid).num_threads() < before + 4  # each copy left would keep its engine's


def test_a_move_that_fails_leaves_the_model_working(tmp_path, paths, library):
    folder = shutil.copytree(paths["bert"], tmp_path / "bert")
    with Server(tmp_path, {"bert": folder}, rig="twin") as server:
        assert move(server, "bert", "cuda:1").message == "bert stays on cpu: cuda:1 is broken"
        assert [move(server, "bert", device).status for device in ("cuda:2", "auto", "cpu")] == [400, 400, 200]
        assert move(server, str(folder), "cpu").status == 404
        (folder / "model.safetensors").unlink()
        assert move(server, "bert", "cuda:0").status == 422
        embeds_rightly(server, library)


@pytest.mark.gpu
def test_nvml_reads_a_real_card(server):
    gpu = until(lambda: first_news(server)["samples"])[-1]["gpus"][0]
    assert (0 < gpu["celsius"] < 110, 0 < gpu["watts"] < 2000, 0 < gpu["memory"] < gpu["memory_limit"]) == (True,) * 3

"""What the GPU panel and the move buttons get from their routes, with a real card and NVML. It needs no browser."""

import json
from contextlib import contextmanager

import pynvml
import pytest
from numpy.testing import assert_allclose
from websockets.sync.client import connect

from tests.serve.running import Server, until
from warpnet.backends.cuda import probe

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def served(tmp_path_factory, paths):
    with Server(tmp_path_factory.mktemp("card"), {name: paths[name] for name in ("bert", "parrot")}) as server:
        yield server


@pytest.fixture(scope="module")
def cards():
    """NVML's handles, opened here so that the server's readings can be compared with direct ones."""
    pynvml.nvmlInit()
    yield [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    pynvml.nvmlShutdown()


@contextmanager
def feed_of(server):
    """A function that waits for the next message, as the page gets it."""
    with connect(f"ws://127.0.0.1:{server.port}/dashboard/feed", proxy=None) as socket:
        yield lambda: json.loads(socket.recv(30))


def next_readings(news):
    return until(lambda: news()["samples"])[-1]["gpus"]


def test_the_panel_lists_the_cards_that_cuda_sees(served):
    with feed_of(served) as news:
        devices, readings = news()["devices"], next_readings(news)
    assert devices == ["cpu", *(f"cuda:{index}" for index in range(len(probe.gpus())))]
    sizes = {reading["name"]: reading["memory_limit"] for reading in readings}
    for gpu in probe.gpus():
        assert sizes[gpu["name"]] == pytest.approx(gpu["memory_bytes"], rel=0.05)  # CUDA omits the driver's share


def test_the_readings_follow_nvml_in_the_units_that_the_page_shows(served, cards):
    with feed_of(served) as news:
        readings = next_readings(news)
        assert len(readings) == len(cards)
        for reading, card in zip(readings, cards, strict=True):
            assert reading["watts_limit"] == pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000
            assert 1 < reading["watts"] < 2 * reading["watts_limit"]
            assert 0 <= reading["busy"] <= 100

        def agrees():
            reading = next_readings(news)[0]
            memory = pynvml.nvmlDeviceGetMemoryInfo(cards[0]).used
            celsius = pynvml.nvmlDeviceGetTemperature(cards[0], pynvml.NVML_TEMPERATURE_GPU)
            return abs(reading["memory"] - memory) < 64 << 20 and abs(reading["celsius"] - celsius) <= 2

        until(agrees, 60)  # other processes may be using the card between the two readings


def test_each_button_moves_the_model_and_every_page_hears_of_it(served, library):
    with feed_of(served) as news:
        for device in [*reversed(news()["devices"]), "cuda:0"]:
            for name in ("bert", "parrot"):
                answer = served.ask("/dashboard/move", {"model": name, "device": device})
                assert (answer.status, answer.body.get("device")) == (200, device), answer.body
            settled = [(device, None)] * 2
            until(lambda: [(model["device"], model["moving_to"]) for model in news()["models"]] == settled)  # noqa: B023
            vector = served.client.embeddings.create(model="bert", input="the cat sat").data[0].embedding
            assert_allclose(vector, library["bert"].embed("the cat sat"), atol=1e-4)
            assert served.client.completions.create(model="parrot", prompt="g").choices[0].text == "xENDyz"
        assert next_readings(news)[0]["memory"] > 100 << 20  # the server's CUDA context alone takes more


def test_a_card_that_is_not_there_is_refused(served):
    answer = served.ask("/dashboard/move", {"model": "bert", "device": f"cuda:{len(probe.gpus())}"})
    assert (answer.status, "cuda:0" in answer.message) == (400, True)

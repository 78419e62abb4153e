"""The decoder parts from end to end, with tiny models on the CPU. The CUDA graph is faked."""

import time
from dataclasses import replace

import pytest

import warpnet as wn
from benchmarks.checkpoints.decoders import checkpoint
from benchmarks.harness import shapes
from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.harness.cases import WARPNET
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.trials.decoder import generate

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from benchmarks.parts import decoder_scale, decoders  # noqa: E402
from benchmarks.peers import reference_decoder, tuned_decoder  # noqa: E402
from benchmarks.peers.encoder_comparison import TUNED  # noqa: E402

TINY = {"vocab_size": 500, "initializer_range": 0.2}
GPT2 = Decoder("gpt2", {**shapes.DECODERS[0].config, **TINY, "n_layer": 3, "n_embd": 64, "n_head": 4})
SIZES = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96}
LLAMA = Decoder(
    "llama", {**shapes.LLAMA_8B.config, **TINY, **SIZES, "num_attention_heads": 4, "num_key_value_heads": 2}
)


@pytest.fixture(autouse=True)
def short_and_without_a_graph(monkeypatch):
    monkeypatch.setattr(decoders, "_WORK", Workload(1, 20, 12, warm_ups=2, calls=2))
    monkeypatch.setattr(tuned_decoder, "record", lambda step: step)


def measure(setup, shape, monkeypatch):
    monkeypatch.setattr(shapes, "DECODERS", (shape,))
    (case,) = decoders.cases(setup)
    case.prepare()
    return case.measure()


@pytest.mark.parametrize("shape", [GPT2, LLAMA], ids=lambda shape: shape.name)
def test_the_peer_is_right_and_compiles_one_block_for_all(setup, shape, monkeypatch):
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    figures = measure(setup, shape, monkeypatch)
    assert (figures.error, list(figures.ratios)) == ("", [TUNED])
    assert counts["unique_graphs"] - before == 3


@pytest.mark.parametrize("fault", ["late", "capture", "wrong", "skipped"])
def test_warpnet_keeps_its_figure_without_the_peer(setup, fault, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: time.sleep(60) if fault == "late" else function)
    monkeypatch.setattr(tuned_decoder, "record", lambda step: int if fault == "wrong" else 1 / 0)
    changes = {"late": {"prepare_deadline": 0}, "skipped": {"skip_tuned_decoders": True}}.get(fault, {})
    figures = measure(replace(setup, **changes), LLAMA, monkeypatch)
    assert list(figures.values) == [WARPNET]
    assert figures.error == ("" if fault == "skipped" else f"{TUNED} did not run")


@pytest.mark.parametrize("shape", [GPT2, LLAMA], ids=lambda shape: shape.name)
def test_a_reply_to_another_prompt_is_wrong_and_a_cached_prompt_is_refused(setup, shape):
    reference = reference_decoder.build(shape, "cpu")
    model = wn.load(checkpoint(setup.checkpoints, shape), device="cpu")
    prompt = list(range(70))
    (sequence,) = generate(model, [prompt], 30).sequences
    reference_decoder.check_replies(WARPNET, reference, [sequence], 70)
    with pytest.raises(WrongAnswerError):
        reference_decoder.check_replies(WARPNET, reference, [[*range(100, 169), *sequence[69:]]], 70)
    with pytest.raises(RuntimeError, match="in the cache"):
        generate(model, [prompt], 1)


def test_a_workload_that_fails_costs_only_its_own_row(setup, monkeypatch):
    workloads = Workload(1, 200_000, 2, 0, 1), Workload(3, 70, 5, 1, 2), Workload(1, 130, 1, 1, 2)
    monkeypatch.setattr(shapes, "DECODER_WORKLOADS", {LLAMA: workloads})
    failed, *rest = (case.measure() for case in decoder_scale.cases(setup))
    assert "200,000 tokens" in failed.error
    assert [figures.unit for figures in rest if WARPNET in figures.values] == ["ms a step", "ms", "s", "MB", "MB"]

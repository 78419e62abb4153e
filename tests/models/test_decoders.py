"""Every decoder family against transformers' stored outputs, and its cached steps against its uncached pass."""

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.cached import Stepper, cached_logits, sequences_of, uncached_logits
from tests.models.test_families import TOLERANCE, assert_close
from warpnet.core import dtypes
from warpnet.engine.step import Entry, shape_of

GENERATORS = [name for name in tiny.DECODERS if "token_logits" in tiny.expected(name)]
# The tokens that a step takes of a sequence, given its index and how many are done.
CHUNKS = {
    "whole": lambda index, done: 1000,
    "decoded": lambda index, done: 1 if done >= 55 or index < 2 else 55,
    "chunked": lambda index, done: (1, 2, 64, 7, 33, 1)[(index + done) % 6],
}


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", tiny.DECODERS)
@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
def test_matches_transformers(name, device, dtype, replayed):
    network, stored = tiny.load(name, device, dtype), tiny.expected(name)
    hidden, scores = tiny.run(network, stored, device, replayed=replayed)
    assert np.isfinite(hidden).all()
    assert_close(hidden[stored["rows"]], stored["hidden"], dtype)
    assert (network.lm_head is not None, scores is not None) == ("token_logits" in stored, "logits" in stored)
    if network.lm_head:
        logits = np.concatenate(uncached_logits(network, sequences_of(stored), replayed=replayed))
        assert logits.dtype == np.float32
        assert_close(logits[stored["rows"]], stored["token_logits"], dtype)
    if scores is not None:  # the second sequence ends in the padding token, which only `Model` leaves off
        assert_close(np.delete(scores, 1, 0), np.delete(stored["logits"], 1, 0), dtype)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("chunks", CHUNKS)
def test_cached_together_equals_uncached_alone(name, device, dtype, chunks):
    network, sequences = tiny.load(name, device, dtype), sequences_of(tiny.expected(name))
    for ids, found in zip(sequences, cached_logits(network, sequences, CHUNKS[chunks]), strict=True):
        (wanted,) = uncached_logits(network, [ids])
        assert len(ids) - 1 in found
        assert_close(np.array(list(found.values())), wanted[list(found)], dtype)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", GENERATORS)
def test_greedy_steps_feed_each_other_without_the_host(name, device, dtype):
    network, prompts, count = tiny.load(name, device, dtype), [[5, 9, 2], list(range(30)) * 2], 10
    stepper, tokens = Stepper(network, [[0] * (len(prompt) + count) for prompt in prompts], sampled=True), []
    wait = stepper.start([], dict(enumerate(prompts)))
    for _ in range(count):
        earlier, wait = wait, stepper.start([0, 1], {})
        tokens.append(list(earlier().values()))
    for prompt, new in zip(prompts, np.transpose(tokens).tolist(), strict=True):
        logits = uncached_logits(network, [prompt + new])[0][len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[range(count), new]).max() < TOLERANCE[dtype]


def test_longrope_goes_long_past_the_original_context():
    network = tiny.load("decoders/phi3-longrope")
    assert [network.position_offset(length) for length in (1, 65, 66, 256)] == [0, 0, 65, 65]
    assert network.blocks[0].attention.rope.shape == (65 + 256, 12)
    assert tiny.load("decoders/phi3").position_offset(256) == 0


def test_a_stream_beyond_float16_stays_finite(device, tmp_path):
    def spiked(tensors):
        for layer in range(2):
            tensors[f"transformer.h.{layer}.mlp.c_proj.bias"][3] = 60_000
        return tensors

    folder = tiny.altered("decoders/gpt2", tmp_path, tensors=spiked)
    (found,), (wanted,) = (uncached_logits(tiny.load(folder, device, x), [[1, 2, 3]]) for x in ("float16", "float32"))
    assert_close(found, wanted, "float16")


def test_an_embedder_refuses_to_give_logits():
    with pytest.raises(wn.UnsupportedError, match=r"lm_head\.weight"):
        uncached_logits(tiny.load("decoders/qwen3-embedder"), [[1]])


@pytest.mark.parametrize(("ids", "gathers"), [([], []), ([3, 4, 5], ["Gather", "Gather"])])
def test_a_step_has_five_ops_a_layer_and_one_row_of_logits(ids, gathers):
    """After the last attention, a prompt keeps only its last row."""
    stepper = Stepper(tiny.load("decoders/qwen3"), [[3, 4, 5]])
    nodes = stepper.program.record(shape_of([Entry(3, [[0]], ids=ids)]))[0].nodes
    attention, rest = ["Linear", "Attention"], ["Linear", "Linear", "Linear"]
    expected = ["Feed", "Embed", *attention, *rest, *attention, *gathers, *rest, "Linear", "Sample"]
    assert [type(op).__name__ for op, _ in nodes] == expected
    assert nodes[-2][1][0].shape == (1, 48)

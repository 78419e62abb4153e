"""Every decoder family against transformers' stored outputs, and its cached steps against its uncached pass."""

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.cached import Stepper, cached_logits, sequences_of, uncached_logits
from tests.models.test_families import TOLERANCE, assert_close
from warpnet.backends import get_backend
from warpnet.core import dtypes
from warpnet.core.paging import PAGE_TOKENS, Cache
from warpnet.core.program import record
from warpnet.core.step import Entry, pack_step, unpack_step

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
    assert (network.has_head, scores is not None) == ("token_logits" in stored, "logits" in stored)
    if network.has_head:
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
    stepper, tokens = Stepper(network, [len(prompt) + count for prompt in prompts]), []
    pending = stepper.submit(dict(enumerate(prompts)), sampled=True)
    for _ in range(count):
        before, pending = pending, stepper.submit({0: [-1], 1: [-1]}, sampled=True)
        tokens.append(before.result())
    for prompt, new in zip(prompts, np.transpose(tokens).tolist(), strict=True):
        logits = uncached_logits(network, [prompt + new])[0][len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[range(count), new]).max() < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", {"activation_function": "gelu"}),
        ("gpt2-awkward", {"scale_attn_by_inverse_layer_idx": False}),
        ("gpt2-classifier", {"scale_attn_weights": True}),
        ("llama", {"rms_norm_eps": 1e-5}),
        ("llama-3", {"original_max_position_embeddings": 65}),
        ("mistral", {"sliding_window": 69}),
        ("mistral", {"sliding_window": 71}),
        ("mistral", {"sliding_window": None}),
        ("mistral-bidirectional", {"sliding_window": 8}),
        ("mistral-bidirectional", {"is_causal": True}),
        ("qwen2-yarn", {"layer_types": None, "max_window_layers": 0}),
        ("qwen2-yarn", {"layer_types": None, "use_sliding_window": False}),
        ("phi3", {"sliding_window": 34}),
        ("phi3-longrope", {"original_max_position_embeddings": 66}),
    ],
)
def test_stored_outputs_would_expose_a_small_mistake(name, change, tmp_path):
    name = f"decoders/{name}"
    assert tiny.hidden_error(name, tiny.altered(name, tmp_path, config=change)) > 5 * TOLERANCE["float32"]


def test_longrope_goes_long_past_the_original_context():
    network = tiny.load("decoders/phi3-longrope")
    assert [network.position_offset(length) for length in (1, 65, 66, 256)] == [0, 0, 65, 65]
    assert network.rotary_table.shape == (65 + 256, 12)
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


@pytest.mark.parametrize(("ids", "pooled"), [([3], []), ([3, 4, 5], ["Pool"])])
def test_a_step_has_five_ops_a_layer_and_one_row_of_logits(ids, pooled):
    network, backend = tiny.load("decoders/qwen3"), get_backend("cpu")
    shapes = ((1, 2, 2, PAGE_TOKENS, 128), "float32"), ((1, PAGE_TOKENS), "int32"), ((1,), "int32")
    cache = Cache(*(backend.reserve(*shape).tensor for shape in shapes))
    capacity, packed = pack_step([Entry(ids, len(ids), [0], 0)], padded=False)

    def step(tensor):
        ids, positions, histories = unpack_step(capacity, tensor)
        return [network.step(ids, positions, cache, histories)]

    steps = record(step, backend, [(packed.shape, "int32")]).nodes
    block = ["Linear", "Attention", "Linear", "Linear", "Linear"]
    assert [type(op).__name__ for op, _ in steps] == ["Recall", "Embed", *block * 2, *pooled, "Linear", "Sample"]
    assert steps[-2][1][0].shape == (1, 48)

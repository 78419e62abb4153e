"""FLOPs and bytes against values worked out by hand. Every tensor is float32 unless a test says otherwise."""

from functools import partial

import numpy as np
import pytest

import warpnet as wn
from tests.models.tiny import DECODERS, FOLDER, NAMES
from warpnet.backends.numpy import CPU
from warpnet.core.batch import pack
from warpnet.core.ops import Op
from warpnet.profiler import workloads


def ones(*shape, dtype="float32"):
    return wn.tensor(np.ones(shape, np.float32), dtype, "cpu")


def work(part):
    return [(op.name, op.flops, op.bytes) for op in part.ops]


def attention(queries, keys, **options):
    """Two sequences, and 4 heads of 8 over 2: a pair costs 4 * 4 * 8 FLOPs, and a query or a key moves 256 or 128 B."""
    return lambda: wn.ops.attention(ones(2, queries, 4, 8), ones(2, keys, 2, 8), ones(2, keys, 2, 8), **options)


EAGER = {
    "linear": (lambda: wn.ops.linear(ones(2, 3, 5), ones(7, 5)), 2 * 6 * 7 * 5, 4 * (30 + 35 + 42)),
    "linear + relu + residual": (
        lambda: wn.ops.linear(ones(3, 5), ones(7, 5), ones(7), activation="relu", residual=ones(3, 7)),
        2 * 3 * 7 * 5,
        4 * (15 + 35 + 7 + 21 + 21),
    ),
    "matmul": (lambda: ones(2, 3, 5) @ ones(5, 7), 2 * 6 * 7 * 5, 4 * (30 + 35 + 42)),
    "add": (lambda: ones(3, 5) + ones(5), 15, 4 * (15 + 5 + 15)),
    "gelu": (lambda: wn.ops.gelu(ones(3, 5, dtype="float16")), 15, 2 * 30),
    "convert": (lambda: ones(3, 5).to(dtype="bfloat16"), 0, 15 * (4 + 2)),
    "softmax": (lambda: wn.ops.softmax(ones(3, 5)), 75, 4 * 30),
    "layer_norm": (lambda: wn.ops.layer_norm(ones(3, 5), ones(5), ones(5)), 7 * 15, 4 * 40),
    "rms_norm": (lambda: wn.ops.rms_norm(ones(3, 5), ones(5)), 4 * 15, 4 * 35),
    "attention": (attention(3, 5), 2 * 15 * 128, 2 * (3 * 256 + 5 * 128)),
    "causal attention": (attention(3, 5, causal=True), 2 * (3 + 4 + 5) * 128, 2 * (3 * 256 + 5 * 128)),
    "attention + window": (attention(4, 4, window=2), 2 * (2 + 3 + 3 + 2) * 128, 2 * (4 * 256 + 4 * 128)),
    "causal attention + window": (attention(2, 9, causal=True, window=3), 2 * 6 * 128, 2 * (2 * 256 + 4 * 128)),
}


@pytest.mark.parametrize("name", EAGER)
def test_eager_ops(name):
    call, flops, nbytes = EAGER[name]
    with wn.profile() as report:
        call()
    assert work(report.passes[0]) == [(name, flops, nbytes)]


def test_an_encoder():
    """Width 64 throughout, 2 heads and 3 labels; 8 tokens, of 4 ids and 5 positions."""
    model = wn.load(FOLDER / "bert", "cpu")
    with wn.profile() as report:
        model.logits([[5, 6, 7], [5, 6, 7, 8, 8]])
    (part,) = report.passes
    row, matrix = 64 * 4, 64 * 64 * 4
    assert (part.kind, part.sequences, part.tokens, part.longest) == ("forward pass", 2, 8, 5)
    assert work(part)[:4] == [
        ("embed + layer_norm", 8 * 64 * (2 + 7), (4 + 5 + 1) * row + 3 * 8 * 4 + 2 * row + 8 * row),
        ("linear", 2 * 8 * 192 * 64, 8 * row + 3 * matrix + 3 * row + 8 * 3 * row),
        ("attention", 4 * (9 + 25) * 64, 8 * 4 * row),
        ("linear + residual", 2 * 8 * 64 * 64, 3 * 8 * row + matrix + row),
    ]
    assert work(part)[-3:] == [
        ("pool first", 0, 2 * 2 * row),
        ("linear + tanh", 2 * 2 * 64 * 64, 2 * 2 * row + matrix + row),
        ("linear", 2 * 2 * 3 * 64, 2 * row + 3 * row + 3 * 4 + 2 * 3 * 4),
    ]


def test_a_vision_transformer():
    """32 x 32 images in 16 patches of 8 x 8 x 3, and a class token."""
    model = wn.load(FOLDER / "vit", "cpu")
    with wn.profile() as report:
        model.forward(np.zeros((3, 3, 32, 32), np.float32))
    (part,) = report.passes
    assert work(part)[:2] == [
        ("patches", 2 * 51 * 192, 4 * (3 * 32 * 32 * 3 + 6 + 51 * 192)),
        ("linear + residual", 2 * 51 * 64 * 192, 4 * (51 * 192 + 64 * 192 + 2 * 51 * 64)),
    ]
    assert ("attention", 4 * 3 * 17 * 17 * 64, 4 * 4 * 51 * 64) in work(part)


def test_a_decoder():
    """Width 128, an MLP of 64, 2 heads of 64 over 1, and 48 tokens in the vocabulary."""
    model = wn.load(FOLDER / "decoders/llama", "cpu")
    with wn.profile() as report:
        model.generate_batch([[5] * 3, [6] * 70], max_new_tokens=2, ignore_eos=True)
    prefill, decode = report.passes
    assert (prefill.kind, prefill.tokens, decode.kind, decode.tokens) == ("prefill step", 73, "decode step", 2)
    assert work(prefill)[3][1] == 4 * 128 * (3 * 4 // 2 + 70 * 71 // 2)
    assert work(prefill)[-2] == work(decode)[-2]
    queries_and_results, cache, rotation = 2 * 2 * 128, (4 + 71 + 2) * 2 * 64, 2 + 32  # positions, frequencies
    assert work(decode)[:6] == [
        ("feed", 0, 4 * 2 * 2),
        ("embed", 0, 4 * (2 + 2 * 128 + 2 * 128)),
        ("rms_norm + linear", 2 * 2 * 256 * 128, 4 * (2 * 128 + 128 + 256 * 128 + 2 * 256)),
        ("rotary + cached attention", 4 * 128 * (4 + 71), 4 * (queries_and_results + cache + rotation)),
        ("linear + residual", 2 * 2 * 128 * 128, 4 * (3 * 2 * 128 + 128 * 128)),
        ("rms_norm + linear + gated silu", 2 * 2 * 128 * 128, 4 * (2 * 128 + 128 + 128 * 128 + 2 * 64)),
    ]
    assert work(decode)[-1] == ("sample", 2 * 48, 4 * (2 * 48 + 2))


@pytest.mark.parametrize(("quantize", "band"), [("int8", 16 * 128 + 64), ("int4", 16 * 64 + 2 * 64)])
def test_quantised_weights_count_as_they_are_stored(quantize, band):
    """`band` is the bytes of 16 rows of 128. The load is profiled too, for the sake of its ops."""
    with wn.profile() as report:
        wn.load(FOLDER / "decoders/llama", "cpu", quantize=quantize).generate([5], max_new_tokens=1)
    expected = f"rms_norm + {quantize} linear", 2 * 256 * 128, 16 * band + 4 * (128 + 128 + 256)
    assert work(report.passes[-1])[2] == expected


def test_every_op_has_a_cost():
    assert [op for op in Op.__subclasses__() if op.cost is Op.cost] == []


@pytest.mark.parametrize("name", ["bert", "modernbert", "decoders/llama"])
def test_padding_counts_for_nothing(name):
    function = wn.load(FOLDER / name, "cpu")._encoder._pipeline._function

    def count(padded):
        capacity, array = pack(np.arange(2, 21), [3, 7, 9], padded=padded)
        workload = workloads.batch(CPU, function, (capacity, "unit vectors"), array, 3)
        return capacity, list(workload.costs(workload.program.nodes))

    (exact, expected), (bucket, found) = count(False), count(True)
    assert (exact, bucket) == ((19, 3), (32, 4))
    assert found == expected


@pytest.mark.parametrize("name", [*NAMES, *DECODERS])
def test_every_family(name):
    model = wn.load(FOLDER / name, "cpu", "bfloat16")
    inputs = np.zeros((2, 32, 32, 3), np.uint8) if model.takes_images else [[2, 3, 4], [5, 6]]
    generate = partial(model.generate_batch, max_new_tokens=2, ignore_eos=True)
    with wn.profile() as report:
        (generate if model.can_generate else model.embed)(inputs)
    assert len(report.passes) == 1 + model.can_generate
    for part in report.passes:
        assert part.sequences == 2 and part.flops > 0
        assert all(op.bytes > 0 and op.seconds > 0 and op.dtype == "float32" for op in part.ops)

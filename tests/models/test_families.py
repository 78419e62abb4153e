"""Every family against transformers' stored outputs, on each device and in each dtype."""

from itertools import pairwise

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.mistakes import MISTAKES
from warpnet.backends import get_backend
from warpnet.core import dtypes, ops
from warpnet.core.batch import pack, unpack
from warpnet.core.program import record

# Values reach 5 and are rounded after each of some 20 ops. The 16-bit types get 16 of their epsilons, about three times
# the worst that NumPy shows. float32 gets more of its own, since there the order of a sum matters as much as rounding;
# that is still far below the effect of the wrong GELU.
TOLERANCE = {"float32": 2e-5, "float16": 16 * 2**-10, "bfloat16": 16 * 2**-7}


def assert_close(found, wanted, dtype):
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() < TOLERANCE[dtype]
    if wanted.size > 100:  # rounding errors are seldom at their worst, where a mistake shifts everything
        assert np.sqrt(np.mean((found - wanted) ** 2)) < TOLERANCE[dtype] / 5


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", tiny.NAMES)
@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
def test_matches_transformers(name, device, dtype, replayed):
    stored = tiny.expected(name)
    hidden, logits = tiny.run(tiny.load(name, device, dtype), stored, device, replayed=replayed)
    assert np.isfinite(hidden).all()
    assert_close(hidden[stored["rows"]], stored["hidden"], dtype)
    assert (logits is None) == ("logits" not in stored)
    if logits is not None:
        assert_close(logits, stored["logits"], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", tiny.TEXT_NAMES)
def test_packed_equals_alone(name, device, dtype):
    network, stored = tiny.load(name, device, dtype), tiny.expected(name)
    packed, _ = tiny.run(network, stored, device, replayed=True)
    for start, stop in pairwise([0, *np.cumsum(stored["lengths"])]):
        alone = {key: stored[key][start:stop] for key in ("ids", "types") if key in stored}
        assert_close(tiny.run(network, alone | {"lengths": [stop - start]}, device)[0], packed[start:stop], dtype)


@pytest.mark.parametrize("name", tiny.IMAGE_NAMES)
def test_batches_of_any_size_and_order_agree(name, device):
    network, stored = tiny.load(name, device), tiny.expected(name)
    image = stored["pixels"][:1]
    alone, _ = tiny.run(network, stored | {"pixels": image}, device, replayed=True)
    for count in (5, 2, 9):
        found, _ = tiny.run(network, stored | {"pixels": image.repeat(count, 0)}, device, replayed=True)
        assert_close(found, np.tile(alone, (count, 1)), "float32")


def test_float_pixels_equal_bytes(device):
    stored = tiny.expected("vit")
    _, logits = tiny.run(tiny.load("vit", device), stored | {"pixels": stored["pixels"].astype(np.float32)}, device)
    assert_close(logits, stored["logits"], "float32")


@pytest.mark.parametrize("shape", [(1, 32, 40, 3), (1, 32, 32, 1), (1, 3, 32, 32), (32, 32, 3), (0, 32, 32, 3)])
def test_image_of_another_shape_is_refused(shape):
    pixels, ones = get_backend("cpu").upload(np.zeros(shape, np.uint8)), wn.tensor(np.ones(3), device="cpu")
    with pytest.raises(wn.InputError, match=r"\(32, 32, 3\)"):
        tiny.load("vit").encode(pixels, ones, ones)


@pytest.mark.parametrize(("name", "change"), MISTAKES, ids=str)
def test_stored_outputs_would_expose_a_small_mistake(name, change, tmp_path):
    assert tiny.hidden_error(name, tiny.altered(name, tmp_path, config=change)) > 5 * TOLERANCE["float32"]


def test_roberta_positions_skip_padding_and_restart_with_each_sequence():
    network = tiny.load("roberta")
    assert network.positions(np.array([0, 9, 1, 9, 2]), [5]).tolist() == [2, 3, 1, 4, 5]
    assert network.positions(np.array([1, 0, 2, 0, 1, 2]), [1, 2, 0, 3]).tolist() == [1, 2, 3, 2, 1, 3]
    assert tiny.load("bert").positions(np.array([0, 1]), [2]) is None


@pytest.mark.parametrize(
    ("name", "max_tokens", "types"),
    [
        ("bert", 40, 2),
        ("roberta", 38, 1),
        ("xlm-roberta", 39, 1),
        ("distilbert", 40, 1),
        ("mpnet", 200, 1),
        ("modernbert", 320, 1),
    ],
)
def test_limits(name, max_tokens, types):
    network = tiny.load(name)
    assert (network.vocab_size, network.max_tokens, network.type_vocab_size) == (48, max_tokens, types)
    hidden, _ = tiny.run(network, {"ids": np.full(max_tokens, 47), "lengths": [max_tokens]})
    assert hidden.shape == (max_tokens, network.hidden_size)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("bert", "Linear Attention Linear Normalize Linear Linear Normalize"),
        ("modernbert", "Linear Rotary Attention Linear Normalize Linear Linear Normalize"),
    ],
)
def test_ops_keep_the_order_that_lets_a_gpu_fold_norms(name, block):
    network = tiny.load(name)
    capacity, packed = pack(np.arange(5), [5], padded=True)
    program = record(lambda x: [network.encode(unpack(capacity, x))], get_backend("cpu"), [(packed.shape, "int32")])
    assert [type(op).__name__ for op, _ in program.nodes] == ["Embed", *block.split() * 2]
    for (before, (result,)), (op, _) in pairwise(program.nodes):
        if isinstance(op, ops.Normalize):
            assert op.x is result
            assert op.residual is None
            assert before.residual is not None
            assert (op.norm.weight is None) == (name == "modernbert" and op is not program.nodes[-1][0])

"""Making tensors, and their methods."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from warpnet.core.dtypes import FLOATS, NUMPY, PUBLIC

VALUES = np.arange(-12, 12).reshape(2, 3, 4)


@pytest.mark.parametrize("dtype", PUBLIC)
@pytest.mark.parametrize("values", [VALUES, np.array(3), np.zeros((0, 3))], ids=["cube", "scalar", "empty"])
def test_values_come_back(device, dtype, values):
    x = wn.tensor(values, dtype, device)
    assert (x.shape, x.dtype, x.ndim, x.size) == (values.shape, dtype, values.ndim, values.size)
    assert x.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert x.nbytes == x.numpy().nbytes
    for copy in (x.numpy(), np.asarray(x), pickle.loads(pickle.dumps(x)).numpy(), x.to(device="cpu").numpy()):
        assert_array_equal(copy, values.astype(NUMPY[dtype]), strict=True)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.5], "float32"),
        ([1], "int32"),
        ([True], "int32"),
        (np.ones(1, np.uint8), "int32"),
        (np.ones(1, ">f4"), "float32"),
        (np.ones(1, np.float16), "float16"),
        (np.ones(1, ml_dtypes.bfloat16), "bfloat16"),
    ],
)
def test_dtype_follows_the_data(data, dtype):
    x = wn.tensor(data)
    assert (x.dtype, float(x.numpy()[0])) == (dtype, float(data[0]))


def test_a_tensor_shares_nothing_with_its_source_or_its_copies(device):
    source = np.ones(4, np.float32)
    x = wn.tensor(source, device=device)
    source[:] = x.numpy()[:] = 7
    assert_array_equal(x.numpy(), 1)
    assert wn.tensor(x).device == x.device


@pytest.mark.parametrize("source", PUBLIC)
@pytest.mark.parametrize("target", PUBLIC)
def test_casts_round_as_numpy_does(device, source, target):
    values = np.random.default_rng(0).normal(0, 3000, 1001).astype(NUMPY[source])
    x = wn.tensor(values, device=device)
    assert_array_equal(x.to(dtype=target).numpy(), values.astype(np.float32).astype(NUMPY[target]), strict=True)
    assert (x.to(device=device, dtype=target) is x) == (source == target)


def test_moving_and_casting_at_once(device):
    x = wn.tensor(VALUES, "float32").to(device=device, dtype=np.float16)
    assert_array_equal(x.to("cpu", "bfloat16").numpy(), VALUES.astype(ml_dtypes.bfloat16), strict=True)


def test_reshape_and_rows_are_views(device):
    x = wn.tensor(VALUES, "float16", device)
    assert x.reshape(6, 4).shape == x.reshape((-1, 4)).shape == x.reshape([6, -1]).shape == (6, 4)
    assert_array_equal((x.reshape(8, 3).rows(1, 7).rows(2, 4) * 2).numpy(), 2 * VALUES.reshape(8, 3)[3:5])


@pytest.mark.parametrize("dtype", PUBLIC)
def test_operators(device, dtype):
    x, row = wn.tensor(VALUES, dtype, device), wn.tensor(VALUES[0, 0], dtype, device)
    for result, values in [
        (x + row, VALUES + VALUES[0, 0]),
        (row * x, VALUES * VALUES[0, 0]),
        (3 + x, VALUES + 3),
        (x * -2, VALUES * -2),
        (np.int64(2) * x, VALUES * 2),
    ]:
        assert_array_equal(result.numpy(), values.astype(NUMPY[dtype]), strict=True)
    if dtype in FLOATS:
        assert_array_equal((x @ row).numpy(), (VALUES @ VALUES[0, 0]).astype(NUMPY[dtype]), strict=True)


def test_integers_never_pass_through_float32(device):
    x = wn.tensor([2**24 + 1, -(2**30) - 1], device=device)
    assert (x + (2**24 + 3)).numpy().tolist() == [2**25 + 4, 2**24 - 2**30 + 2]
    assert (x * wn.tensor([3, 1], device=device)).numpy().tolist() == [3 * 2**24 + 3, -(2**30) - 1]

"""What the property tests leave out of a tensor's methods: Python's protocols, special values and refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warpnet as wn
from warpnet import ops
from warpnet.core.dtypes import FLOATS

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_axes_move_as_in_numpy(device):
    x = wn.tensor(VALUES, device=device)
    assert_array_equal(x.T, VALUES.T)
    assert_array_equal(x.transpose(0, -2), VALUES.swapaxes(0, 1))
    assert (x.flatten().shape, x.flatten(1).shape, x.flatten(0, 1).shape) == ((24,), (2, 12), (6, 4))
    assert [piece.tolist() for piece in x.split(3, -1)] == [VALUES[..., :3].tolist(), VALUES[..., 3:].tolist()]
    assert [piece.shape[1] for piece in x.split([1, 0, 2], 1)] == [1, 0, 2]
    assert [row.tolist() for row in -x] == (-VALUES).tolist() and len(x) == 2
    assert_array_equal(x**2, VALUES**2)


def test_one_element_is_a_number(device):
    x = wn.tensor([[1.5, 7, 0]], "bfloat16", device)
    assert (float(x[0, 0]), x[:, 1].item(), int(x.sum()), bool(x[0, 2]), x.tolist()) == (
        1.5,
        7,
        8,
        False,
        [[1.5, 7, 0]],
    )
    assert "abc"[x.argmax()] == "b" and x[0, x.argmax()].item() == 7 and type(x.argmax().item()) is int


def test_repr_shows_values_and_a_tensor_is_hashed_by_identity():
    x = wn.tensor([[1, 2.5], [3, 4]], "bfloat16")
    assert repr(x) == "Tensor([[1. , 2.5],\n        [3. , 4. ]], shape=(2, 2), dtype='bfloat16', device='cpu')"
    assert len(repr(wn.tensor(np.zeros((999, 999))))) < 500
    assert len({x, x, x[:]}) == 2 and x in [None, x] and x != x[:]
    assert f"{x.mean():.3f} {x}" == f"2.625 {x!r}"


def test_numpys_functions_read_a_tensor(device):
    x = wn.tensor(VALUES, device=device)
    for function in (np.sum, np.mean, np.max, np.argmax, np.min, np.std):
        assert_allclose(function(x, axis=1), function(VALUES, axis=1), rtol=1e-6)
    assert np.mean(x) < 12 and np.concatenate([x, x]).shape == (4, 3, 4) and np.shape(x) == (2, 3, 4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(device, dtype):
    rows = np.array([[1, np.nan, 5, np.nan], [-np.inf] * 4, [2, 7, 7, -0.0]])
    x = wn.tensor(rows, dtype, device)
    assert x.argmax(1).tolist() == x.T.argmax(0).tolist() == [1, 0, 1]
    assert_array_equal(x.max(1).tolist(), [np.nan, -np.inf, 7])
    assert ops.log_softmax(x)[1].tolist() == [-np.inf] * 4
    assert x[:0].sum(0).tolist() == [0] * 4 and np.isnan(x[:0].mean().item())
    special = np.array([-np.inf, -2, -1, -0.5, -0.0, 0, 0.5, 1, 3, np.inf, np.nan])
    bases = wn.tensor(special, dtype, device)
    with np.errstate(all="ignore"):
        assert_allclose((bases[:, None] ** bases).tolist(), special[:, None] ** special, rtol=2**-7)
        assert_allclose((1 / bases).tolist(), 1 / special, rtol=2**-7)
        assert_allclose(ops.log(bases).tolist(), np.log(special), rtol=2**-7)
        assert_allclose(ops.sigmoid(bases).tolist(), 1 / (1 + np.exp(-special)), rtol=2**-7)


def test_a_long_sum_keeps_its_digits(device):
    x = wn.tensor(np.full((300_000, 2), 0.1), "float16", device)
    assert x.mean(0).tolist() == [x.mean().item()] * 2 == [x[0, 0].item()] * 2


def test_a_graph_records_them_all(device):
    def function(x, positions):
        a, b = ops.rope(x[..., None, :], positions)[:, :, 0].split(2, 2)
        y = ops.concat([ops.exp(-a / 9), ops.cumsum(b, 1) ** 2, 1 - ops.sqrt(x)[:, ::-1]], -1).permute(2, 0, 1)
        return ops.log_softmax(y, 0).T, y.sum((0, 2)), y.argmax(0), y[1], x[-1, 1:], y.max()

    fast = wn.graph(function)
    for shift in 0, 5:
        inputs = wn.tensor(VALUES + shift, device=device), wn.tensor([shift, 1, 9], device=device)
        for found, wanted in zip(fast(*inputs), function(*inputs), strict=True):
            assert_array_equal(found, wanted)


def test_a_graph_embeds_ids_that_it_has_sliced_or_chosen(device):
    table = wn.tensor(VALUES.reshape(6, 4), device=device)
    fast = wn.graph(lambda ids: ops.embedding(ops.concat([ids[:, -1], table.T[:1].argmax(1), ids.argmax(1)]), table))
    assert_array_equal(fast(wn.tensor([[99, 2], [0, 3]], device=device)), table.numpy()[[2, 3, 5, 0, 1]])
    with pytest.raises(wn.InputError, match="id 6"):
        fast(wn.tensor([[0, 6], [0, 3]], device=device))


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (IndexError, "2 is outside axis 0", lambda x: x[2]),
        (IndexError, "at most 3 indices", lambda x: x[0, 0, 0, 0]),
        (IndexError, "has no axis 3", lambda x: x.sum(3)),
        (TypeError, "not list", lambda x: x[[0, 1]]),
        (TypeError, "not bool", lambda x: x[True]),
        (TypeError, "not Tensor", lambda x: x[wn.tensor([0])]),
        (TypeError, "not slice", lambda x: x[:1.5]),
        (ValueError, "step cannot be zero", lambda x: x[::0]),
        (ValueError, "each axis", lambda x: x.permute(0, 0, 1)),
        (ValueError, "add up to 2", lambda x: x.split([1, 2])),
        (ValueError, "and differ", lambda x: x.mean((0, -3))),
        (ValueError, "no maximum", lambda x: x[:0].max(0)),
        (ValueError, "not one number", lambda x: float(x)),
        (TypeError, "no length", lambda x: list(x.sum())),
        (TypeError, "by identity", lambda x: 1 in x),
        (TypeError, r"compare \.item", lambda x: x.argmax() == 23),
        (TypeError, r"compare \.item", lambda x: np.int64(23) != x.argmax()),
        (TypeError, "convert it", lambda x: x.argmax(0) / 2),
        (TypeError, "convert it", lambda x: x.argmax(0).mean()),
        (TypeError, "must be a Tensor", lambda x: VALUES - x),
        (ValueError, "differ only in axis 0", lambda x: ops.concat([x, x[:, 1:]])),
        (TypeError, "list of tensors", lambda x: ops.concat(x)),
        (ValueError, "is empty", lambda x: ops.concat([])),
        (ValueError, r"must be \[seq\]", lambda x: ops.rope(x, wn.tensor([0, 1, 2]))),
        (ValueError, "has no values", lambda x: wn.graph(lambda x: x.sum().item())(x)),
    ],
)
def test_refusals(kind, message, call):
    with pytest.raises(kind, match=message) as caught:
        call(wn.tensor(VALUES))
    assert isinstance(caught.value, wn.WarpNetError)

"""The format of docs/quantization.md, written apart from the backends, and checks of its lookups and of Quantize."""

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.ops.foreign_cases import foreign_matrix
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Quantized
from warpnet.core.ops import Embed, Quantize
from warpnet.formats import FORMATS


def _places(shape, bits):
    """For each weight: its band, the byte of its scale, the byte of its code, and the code's shift there."""
    row, column = np.ogrid[: shape[0], : shape[1]]
    (g, r), (tile, j, t, c) = divmod(row % 16, 2), (column // 64, column // 32 % 2, column // 8 % 4, column % 8)
    lane = 4 * g + t
    if bits == 8:
        return row // 16, row % 16 * 4 + 0 * column, 64 + 1024 * tile + 512 * j + 16 * lane + 8 * r + c, 0
    nibble = c // 2 + 4 * (c % 2)
    code = 576 * tile + 64 + 16 * lane + 8 * j + 4 * r + nibble // 2
    return row // 16, 576 * tile + row % 16 * 4, code, 4 * (nibble % 2)


def fields(data, shape, bits):
    """Each weight's signed code, scale and offset."""
    band, header, code, shift = _places(shape, bits)
    halves = np.ascontiguousarray(data).view(NUMPY["bfloat16"])
    scale, offset = (halves[band, header // 2 + index].astype(np.float64) for index in (0, 1))
    return (data[band, code] >> shift & (1 << bits) - 1) - 2.0 ** (bits - 1), scale, offset


def values(data, shape, bits, dtype):
    def rounded(x):
        return x.astype(np.float32).astype(NUMPY[dtype]).astype(np.float64)

    codes, scale, offset = fields(data, shape, bits)
    return rounded(codes * rounded(scale) + rounded(offset))


def random_matrix(make, rows, columns, bits):
    """The values and the `Quantized` of random codes, padding included, with a header of its own for every group.

    `bits` is 4 or 8, or names one of the `SOURCES` of other programs.
    """
    if isinstance(bits, str):
        return foreign_matrix(make, rows, columns, bits)
    form = FORMATS[f"int{bits}"]
    data = make.random.integers(256, size=form.data_shape((rows, columns)), dtype=np.uint8)
    headers = data.reshape(len(data), -1, 576 if bits == 4 else data.shape[1])[..., :64].view(NUMPY["bfloat16"])
    size = headers[..., ::2].shape
    headers[..., ::2] = make.random.uniform(0.5, 2, size) * 2.0 ** (1 - bits) * columns**-0.5
    headers[..., 1::2] = make.random.uniform(0.05, 0.4, size) * make.random.choice([-1, 1], size) * columns**-0.5
    stored = get_backend(make.device).upload(data)
    return values(data, (rows, columns), bits, make.dtype), Quantized(stored, (rows, columns), form, make.dtype)


def check_lookup(device, dtype, bits, rows, columns, tokens, seed=0):
    make = Inputs(device, dtype, seed)
    (expected, table), ids = random_matrix(make, rows, columns, bits), make.random.integers(rows, size=tokens)
    result = Embed(((table, make.tensor(ids, "int32")),), dtype="float32").run()
    assert result.dtype == "float32"
    assert_array_equal(result.numpy(), expected[ids])


def check_quantize(device, dtype, bits, rows, columns, seed=0):
    """Codes are the nearest, the fit beats plain rounding, and it is as good as NumPy's, whose sums differ in order."""
    make = Inputs(device, dtype, seed)
    weight = make.normal(rows, columns, deviation=0.03)
    weight[::3, :: columns // 2 + 1] *= 8
    weight[1:2], weight[4:5], weight[5:6] = 0, -0.375, abs(weight[5:6])
    costs = (np.exp(make.random.normal(0, 2, columns)) if bits == 4 else np.ones(columns)).astype(np.float32)

    def fitted(place):
        importance = wn.tensor(costs, device=place) if bits == 4 else None
        data = Quantize(wn.tensor(weight, dtype, place), FORMATS[f"int{bits}"], importance).run().numpy()
        assert np.isfinite(values(data, (16 * len(data), -(-columns // 64) * 64), bits, dtype)).all()
        codes, scale, offset = fields(data, weight.shape, bits)
        reachable = weight.clip(offset - 2 ** (bits - 1) * scale, offset + (2 ** (bits - 1) - 1) * scale)
        assert (abs(codes * scale + offset - reachable) <= 0.5001 * scale).all()
        return ((codes * scale + offset - weight) ** 2 * costs).sum(1)

    error, size = fitted(device), 64 if bits == 4 else columns
    groups = np.split(weight, range(size, columns, size), axis=1)
    steps = np.concatenate([np.ptp(x, axis=1, keepdims=True) + 0 * x for x in groups], axis=1) / (2**bits - 1)
    floor = ((weight * 2.0**-8) ** 2 * costs).sum(1)  # an offset has eight bits
    assert (error <= (steps**2 / 4 * costs).sum(1) + floor).all()
    if bits == 4 and rows * columns > 2000 and columns >= 64:
        above = weight - np.concatenate([x.min(1, keepdims=True) + 0 * x for x in groups], axis=1)
        plain = np.rint(above / np.maximum(steps, 1e-30)) * steps - above
        assert error.sum() < (plain**2 * costs).sum()
    if device != "cpu":
        expected = fitted("cpu")
        assert abs(error.sum() - expected.sum()) <= 0.01 * expected.sum() + 0.01 * floor.sum()


BITS = st.sampled_from([4, 8])
_SHAPE = {"bits": BITS, "rows": st.integers(1, 70), "columns": st.integers(1, 200) | st.sampled_from([64, 576])}
LOOKUP = st.fixed_dictionaries(_SHAPE | {"tokens": st.integers(0, 40), "seed": st.integers(0, 99)})
QUANTIZE = st.fixed_dictionaries(_SHAPE | {"seed": st.integers(0, 99)})

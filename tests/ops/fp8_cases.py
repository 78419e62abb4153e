"""The FP8 format of docs/quantization.md, written apart from the backends, and checks of the ops that read it."""

import numpy as np
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.ops import formulas
from tests.ops.inputs import Inputs, with_nan_rows
from warpnet.backends import get_backend
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Norm, Quantized
from warpnet.core.ops import Linear, Quantize
from warpnet.formats.fp8 import FP8, Fp8

FORMS = {"row": FP8, "block": Fp8(128, square=True), "slice": Fp8(128), "narrow": Fp8(20)}

_EXPONENT, _MANTISSA = np.divmod(np.arange(127), 8)
_MAGNITUDES = np.where(_EXPONENT, (8 + _MANTISSA) * 2.0 ** (_EXPONENT - 10), _MANTISSA * 2.0**-9)
CODE_VALUES = np.concatenate([_MAGNITUDES, [np.nan], -_MAGNITUDES, [np.nan]])
# The tensor cores keep 14 bits of a slice's sum, and cut each of its 128 products to them.
_SHORT_SUMS = 2.0**-10


def _places(shape, group):
    """For each weight: its band, the byte of its code, and the index of its scale among the band's floats."""
    row, column = np.ogrid[: shape[0], : shape[1]]
    scale = -(-shape[1] // 128) * 512 + (column // group if group else 0 * column) * 16 + row % 16
    return row // 16, column // 128 * 2048 + row % 16 * 128 + column % 128, scale


def values(data, shape, group):
    band, code, scale = _places(shape, group)
    return CODE_VALUES[data[band, code]] * np.ascontiguousarray(data).view(np.float32)[band, scale]


def nearest_codes(x):
    """Ties go to the even code."""
    between = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2
    low, high = (np.searchsorted(between, abs(x), side) for side in ("left", "right"))
    return (np.where(low % 2, high, low) + 128 * np.signbit(x)).astype(np.uint8)


def narrow(x):
    """The codes of activations, padded to whole slices, and their scales `[rows, slices]`."""
    slices = np.pad(x, ((0, 0), (0, -x.shape[1] % 128))).astype(np.float32).reshape(len(x), -1, 128)
    peaks = np.maximum(abs(slices).max(2), np.float32(1e-30))
    return nearest_codes(slices * (np.float32(448) / peaks)[..., None]).reshape(len(x), -1), peaks / 448


def widen(codes, scales):
    return CODE_VALUES[codes] * scales.astype(np.float64).repeat(128, axis=1)


def narrowed(x):
    return widen(*narrow(x))[:, : x.shape[1]]


def random_matrix(make, rows, columns, form=FP8, coarse=False):
    """The values and the `Quantized` of codes of every size, or else of `coarse` ones whose sums need few bits."""
    shape = rows, columns
    spread = make.random.normal(0, 80, shape) * make.random.choice([1, 1, 1e-2, 1e-4], shape)
    codes = nearest_codes(64.0 * make.random.integers(-2, 3, shape) if coarse else spread)
    each = 128 if form.square else 1
    scales = make.random.uniform(0.5, 2, (-(-rows // each), form.groups(columns))).repeat(each, axis=0)[:rows]
    data = form.encode(codes, (scales * columns**-0.5 / 80).astype(np.float32))
    return values(data, shape, form.group), Quantized(get_backend(make.device).upload(data), shape, form, make.dtype)


def check_quantize(device, dtype, rows, columns, seed=0):
    weight = Inputs(device, dtype, seed).normal(rows, columns, deviation=0.03)
    weight[::3, :: columns // 2 + 1] *= 256
    weight[1:2] = 0
    data = Quantize(wn.tensor(weight, dtype, device), FP8).run().numpy()
    peaks = abs(weight).max(1, keepdims=True)
    half_step = np.maximum(abs(weight) * 2.0**-4, peaks / 448 * 2.0**-10)
    assert (abs(values(data, weight.shape, 0) - weight) <= 1.0001 * half_step).all()
    assert_array_equal(data, FP8.fit(weight.astype(np.float32), None))


def check_linear(
    device, dtype, m, n, k, form="row", kind=None, ending="plain", activation=None, bias=False, *,
    narrows=bool, rounds=False, coarse=False, padding=0, seed=0,
):  # fmt: skip
    """`kind` is the norm's. `ending` is "plain", "gated" or "added", with any activation; "float32" or "residual".

    Once the op has run, `narrows` says whether it took x in FP8. With `rounds`, it may round the weights to the dtype.
    """
    label = f"fp8 linear {locals()}"
    make, gated, fp32_out = Inputs(device, dtype, seed), ending == "gated", ending in ("float32", "residual")
    rows, activation, result_dtype = 2 * n if gated else n, *((None, "float32") if fp32_out else (activation, dtype))
    weight, packed = random_matrix(make, rows, k, FORMS[form], coarse)
    biases = make.normal(rows) if bias else None
    residual = make.normal(m, n) if ending in ("added", "residual") else None
    x = make.random.integers(-2, 3, (m, k)) / 2 if coarse else make.normal(m, k)
    x = x * 2.0 ** make.random.integers(-2, 2, (m, -(-k // 128))).repeat(128, axis=1)[:, :k]
    norm, normalised = None, formulas.Expected(x, 0 * x)
    if kind:
        gain, shift = make.normal(k, mean=1), make.normal(k) if kind == "layer" else None
        norm = Norm(kind, 1e-5, make.tensor(gain), make.tensor(shift))
        normalised = formulas.norm(x, kind, 1e-5, gain, shift)
    result = Linear(
        make.tensor(with_nan_rows(x, padding), "float32" if norm else dtype),
        packed,
        make.tensor(biases),
        activation,
        None if residual is None else make.tensor(with_nan_rows(residual, padding), result_dtype),
        gated,
        norm,
        "float32" if fp32_out else None,
    ).run()
    sums = _sums(normalised, weight, dtype, narrows(), rounds, coarse)
    sums = formulas.Expected(sums.values + (biases if bias else 0), sums.slack + formulas.NOISE)
    expected = formulas.activate(formulas.Expected(sums.values[:, :n], sums.slack[:, :n]), activation)
    if gated:
        up, up_slack = sums.values[:, n:], sums.slack[:, n:]
        slack = expected.slack * (abs(up) + up_slack) + abs(expected.values) * up_slack
        expected = formulas.Expected(expected.values * up, slack)
    if residual is not None:
        expected = formulas.Expected(expected.values + residual, expected.slack + formulas.NOISE * abs(residual))
    formulas.assert_matches(result.rows(0, m), expected, result_dtype, label)


def _sums(x, weight, dtype, narrows, rounds, coarse):
    """An element of x that lies within its slack of a rounding boundary may go either way, and with it its scale."""

    def rounded(values):
        return values.astype(NUMPY[dtype]).astype(np.float64)

    middle, low, high = (rounded(x.values + sign * x.slack) for sign in (0, -1, 1))
    doubt, noise = high - low, formulas.NOISE + rounds * formulas.STEP[dtype] / 2
    if narrows:
        moved_scale = (narrow(low)[1] != narrow(high)[1]).repeat(128, axis=1)[:, : middle.shape[1]]
        doubt = np.where(moved_scale, abs(middle) / 8, abs(narrowed(high) - narrowed(low)))
        middle, noise = narrowed(middle), formulas.NOISE if coarse else _SHORT_SUMS
    return formulas.Expected(middle @ weight.T, (doubt + noise * abs(middle)) @ abs(weight.T))

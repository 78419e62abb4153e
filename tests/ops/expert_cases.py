"""A mixture of experts in float64, written apart from the backends, and the cases that are held to it."""

import numpy as np
from hypothesis import strategies as st

from tests.ops import formulas
from tests.ops.foreign_cases import SOURCES, columns_step, foreign_matrix
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Norm, Quantized, Sequences
from warpnet.core.ops.experts import Clamp, Experts, Padding, Router
from warpnet.formats import FORMATS
from warpnet.formats.mxfp4 import MXFP4, Blocks

FORMS = ("plain", "int4", "int8", "fp8", "mxfp4")
EXPERTS = st.fixed_dictionaries(
    {
        "rows": st.sampled_from([1, 1, 2, 3, 8, 17, 70, 200]),
        "count": st.sampled_from([1, 2, 3, 8, 33]),
        "active": st.integers(1, 5),
        "sizes": st.sampled_from([(64, 64), (128, 192), (320, 64), (64, 448), (33, 9), (96, 32)]),
        "form": st.sampled_from([*FORMS, "Q5_1", "act-order"]),
        "activation": st.sampled_from(["silu", "gelu_tanh", Clamp(1.0, 1.702)]),
        "options": st.sets(st.sampled_from(["bias", "all", "scales", "norm", "shared", "gate", "residual"])),
        "padding": st.sampled_from([None, "table", "lengths"]),
        "seed": st.integers(0, 99),
    }
)


def choose(logits, active, renormalize, scales):
    """Each row's experts and their shares."""
    ids = np.array([sorted(range(len(row)), key=lambda index: -row[index])[:active] for row in logits])
    probabilities = np.exp(logits - logits.max(1, keepdims=True))
    shares = np.take_along_axis(probabilities / probabilities.sum(1, keepdims=True), ids, 1)
    shares /= shares.sum(1, keepdims=True) if renormalize else 1
    return ids, (shares + 0 * logits.sum(1, keepdims=True)) * (1 if scales is None else scales[ids])


def clamped(gate, up, limit, alpha):
    gate = np.minimum(gate, limit)
    return (np.clip(up, -limit, limit) + 1) * gate / (1 + np.exp(-alpha * gate))


def mxfp4_values(blocks):
    """By the definition of e2m1: a sign, two bits of exponent and one of mantissa."""
    codes = np.stack([blocks.pairs & 15, blocks.pairs >> 4], -1).reshape(len(blocks.pairs), -1).astype(int)
    exponent, mantissa = codes >> 1 & 3, codes & 1
    sizes = np.where(exponent, 2.0 ** (exponent - 1) * (1 + mantissa / 2), mantissa / 2)
    return np.where(codes & 8, -sizes, sizes) * 2.0 ** (blocks.scales.repeat(32, 1) - 127.0)


def stack(inputs, form, rows, columns):
    """A matrix in `form`, and its values."""
    upload = get_backend(inputs.device).upload
    if form == "mxfp4" and columns % 32 == 0:
        pairs = inputs.random.integers(256, size=(rows, columns // 2), dtype=np.uint8)
        exponents = inputs.random.integers(-2, 1, size=(rows, columns // 32)) + 126 - int(np.log2(columns) / 2)
        blocks = Blocks(pairs, exponents.astype(np.uint8))
        return Quantized(upload(MXFP4.encode(blocks)), (rows, columns), MXFP4, inputs.dtype), mxfp4_values(blocks)
    if form in SOURCES and columns % columns_step(form) == 0:
        return foreign_matrix(inputs, rows, columns, form)[::-1]
    values = inputs.normal(rows, columns, deviation=columns**-0.5)
    if form not in FORMATS:
        return inputs.tensor(values), values
    format = FORMATS[form]
    if form == "int4":  # which is slow to fit
        scales = np.abs(inputs.normal(rows, -(-columns // 64), deviation=0.2 * columns**-0.5, dtype="bfloat16"))
        data = format.encode(inputs.random.integers(-8, 8, size=values.shape, dtype=np.int8), scales)
    else:
        with np.errstate(all="ignore"):
            data = format.fit(values, None)
    values = format.decode(data, columns, inputs.dtype)[:rows].astype(np.float64)
    return Quantized(upload(data), (rows, columns), format, inputs.dtype), values


def _rounded(x, dtype):
    return x.astype(NUMPY[dtype]).astype(np.float64)


def _padded(inputs, kind, rows):
    """The `Padding`, and which rows are live."""
    live = np.ones(rows, bool)
    if kind == "table" and rows > 1:
        live[rows - rows // 3 :] = False
        return Padding(inputs.packed([1, int(live.sum()) - 1], spare=2)[0]), live
    if kind == "lengths" and rows > 1:
        each = 2 - rows % 2
        lengths = np.arange(1, rows // each + 1) % 3
        return Padding(Sequences(len(lengths)), inputs.tensor(lengths, "int32")), lengths.repeat(each) > 0
    return None, live


def make_experts(inputs, rows, count, active, sizes, form="plain", activation="silu", options=(), padding=None):
    """The op, what it should give, and the rows for which that is certain."""
    (width, inner), dtype, active, gate = sizes, inputs.dtype, min(active, count), "gate" in options

    def optional(option, *shape, **more):
        return inputs.normal(*shape, **more) if option in options else None

    padding, live = _padded(inputs, padding, rows)
    x, gain = inputs.normal(rows, width, deviation=3, dtype="float32"), inputs.normal(width, deviation=0.2, mean=1)
    router, router_gain = inputs.normal(count + gate, width, deviation=width**-0.5), optional("norm", width)
    router_bias, up_bias, down_bias = (
        optional("bias", size) for size in (len(router), 2 * count * inner, count * width)
    )
    scales, residual = optional("scales", count, dtype="float32"), optional("residual", rows, width, dtype="float32")
    shared = optional("gate" if gate else "shared", rows, width, dtype="float32")
    (up, up_values), (down, down_values) = (
        stack(inputs, form, 2 * count * inner, width),
        stack(inputs, form, count * width, inner),
    )

    unit = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    normed = _rounded(unit * gain, dtype)
    logits = (normed if router_gain is None else _rounded(unit * router_gain, dtype)) @ router.T
    logits += 0 if router_bias is None else router_bias
    ids, shares = choose(logits[:, :count], active, "all" not in options, scales)
    out, size = np.zeros((rows, width)), np.zeros((rows, 1))
    for expert in range(count):
        chosen, slots = np.nonzero(ids == expert)
        first, second = (slice(expert * each, (expert + 1) * each) for each in (2 * inner, width))
        gates, ups = np.split(normed[chosen] @ up_values[first].T + (0 if up_bias is None else up_bias[first]), 2, 1)
        hidden = (
            clamped(gates, ups, *activation)
            if isinstance(activation, Clamp)
            else formulas.ACTIVATIONS[activation](gates) * ups
        )
        result = _rounded(hidden, dtype) @ down_values[second].T + (0 if down_bias is None else down_bias[second])
        out[chosen] += shares[chosen, slots, None] * result
        size[chosen] += abs(shares[chosen, slots, None]) * (1 + abs(hidden).max(1, keepdims=True))
    out += 0 if shared is None else shared / (1 + np.exp(-logits[:, -1:]) if gate else 1)
    out += 0 if residual is None else residual

    # Float32 noise can take an element of the normalised or hidden row across a rounding boundary: one step of the
    # largest, through a weight that is at most about a half. It can also swap two logits that all but tie.
    step = max(formulas.STEP[dtype] / 2, 4 * formulas.NOISE)
    if form == "fp8" and (width % 64 or inner % 64):  # a GPU then dequantises it, which rounds every weight
        step *= 4
    ranked = np.sort(np.pad(logits[:, :count], ((0, 0), (0, 1)), constant_values=-np.inf))[:, ::-1]
    certain = live & (ranked[:, active - 1] - ranked[:, active] > 2 * step)
    x[~live] = np.nan
    tensor = inputs.tensor
    own_norm = None if router_gain is None else Norm("rms", 1e-5, tensor(router_gain))
    op = Experts(
        tensor(x, "float32"),
        Norm("rms", 1e-5, tensor(gain)),
        Router(
            tensor(router), active, tensor(router_bias), "all" not in options, tensor(scales, "float32"), own_norm, gate
        ),
        up,
        down,
        activation,
        tensor(up_bias),
        tensor(down_bias),
        tensor(shared, "float32"),
        tensor(residual, "float32"),
        padding,
    )
    return op, formulas.Expected(out, step * (size + gate) + formulas.NOISE), certain


def check_experts(device, dtype, seed=0, layout="plain", **case):
    op, expected, certain = make_experts(Inputs(device, dtype, seed, layout), **case)
    found = Inputs("cpu", "float32").tensor(op.run().numpy()[certain])
    formulas.assert_matches(found, formulas.Expected(expected.values[certain], expected.slack[certain]), "float32")

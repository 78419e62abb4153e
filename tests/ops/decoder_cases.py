"""As `cases.py`, for the ops and options that decoders use. `packing` holds the other arguments of a `Step`."""

import numpy as np
from hypothesis import strategies as st
from ml_dtypes import float8_e4m3fn

from tests.ops import formulas
from tests.ops.formulas import Expected, assert_matches
from tests.ops.inputs import Inputs, with_nan_rows
from tests.ops.quantized_cases import random_matrix
from tests.ops.steps import Step
from warpnet.backends import get_backend
from warpnet.core import ops
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import ACTIVATIONS, Heads, Norm, Rotation, Scores
from warpnet.core.ops import Attention, Linear
from warpnet.core.ops.post_norm import PostNorm
from warpnet.core.paging import PAGE_TOKENS, PagedKV

_LAYERS = 2
_TABLE_ROWS = 300
_HEAD_EPS = 1e-3


def check_project(
    device,
    dtype,
    m,
    n,
    k,
    kind=None,
    ending="plain",
    activation=None,
    bias=False,
    stream="unit",
    padding=0,
    seed=0,
    bits=None,
):
    """`kind` is the norm's. `ending` is "plain" or "gated", with any activation, or else "float32" or "residual".

    A `stream` is "unit", "offset" from zero, "faint", or "spiked" with a few values as large as real models reach.
    """
    label = f"project {locals()}"
    make, gated, fp32_out = Inputs(device, dtype, seed), ending == "gated", ending in ("float32", "residual")
    rows, activation = 2 * n if gated else n, None if fp32_out else activation
    weight, bias = make.normal(rows, k, deviation=k**-0.5), make.normal(rows) if bias else None
    weight, packed = random_matrix(make, rows, k, bits) if bits else (weight, None)
    residual = _stream(make, m, n, stream) if ending == "residual" else None
    if kind is None:
        x = make.normal(m, k)
        norm, normalised = None, Expected(x, None)
    else:
        x, gain = _stream(make, m, k, stream), make.normal(k, mean=1)
        shift = make.normal(k) if kind == "layer" else None
        norm = Norm(kind, 1e-5, make.tensor(gain), make.tensor(shift))
        normalised = formulas.norm(x, kind, 1e-5, gain, shift)
    result = Linear(
        make.tensor(with_nan_rows(x, padding), "float32" if norm else dtype),
        packed or make.tensor(weight),
        make.tensor(bias),
        activation,
        None if residual is None else make.tensor(with_nan_rows(residual, padding), "float32"),
        gated,
        norm,
        "float32" if fp32_out else None,
    ).run()
    expected = formulas.linear(normalised.values, weight, bias, activation, residual, gated, dtype, normalised.slack)
    assert_matches(result.rows(0, m), expected, "float32" if fp32_out else dtype, label)


def _stream(make, rows, width, kind):
    x = make.normal(rows, width, mean=3.0 * (kind == "offset"), deviation=1e-3 if kind == "faint" else 1.0)
    if kind == "spiked":
        x[::2, make.random.integers(width, size=2)] = 26_000, -90_000
    return (x * 1.0001).astype(np.float32).astype(np.float64)  # no longer exact in 16 bits


def check_float32_embed(device, dtype, tokens, width, tables=(50,), seed=0):
    label = f"float32 embed {locals()}"
    make = Inputs(device, dtype, seed)
    lookups = [(make.normal(rows, width), make.random.integers(rows, size=tokens)) for rows in tables]
    tensors = tuple((make.tensor(table), make.tensor(ids, "int32")) for table, ids in lookups)
    expected = Expected(sum(table[ids] for table, ids in lookups))
    assert_matches(ops.Embed(tensors, dtype="float32").run(), expected, "float32", label)


def check_post_norm(device, dtype, tokens, width, scale=1.0, seed=0):
    """It is float32 in a model of any dtype."""
    label = f"post-norm {locals()}"
    make = Inputs(device, "float32", seed)
    x, residual, gain = _stream(make, tokens, width, "spiked"), make.normal(tokens, width), make.normal(width, mean=1)
    result = PostNorm(make.tensor(x), Norm("rms", 0.1, make.tensor(gain)), make.tensor(residual), scale).run()
    values, slack = formulas.norm(x, "rms", 0.1, gain, residual)
    assert_matches(result, Expected(values * scale, slack * scale), "float32", label)


def check_gather(device, dtype, tokens, width, count, seed=0):
    label = f"gather {locals()}"
    make = Inputs(device, dtype, seed)
    x, rows = make.normal(tokens, width), make.random.integers(tokens, size=count)
    result = ops.Gather(make.tensor(with_nan_rows(x, 2)), make.tensor(rows, "int32")).run()
    assert_matches(result, Expected(x[rows], 0), dtype, label)


def _rotated(make, q, k, v, fraction, norms, padding=0):
    """A `Rotation` of about this fraction of each head, if any, and the `Expected` queries, keys and values.

    `norms` is whether queries and keys have them, or "all" if values do too.
    """
    if fraction is None:
        return None, Expected(q, None), Expected(k, 0 * k), Expected(v, 0 * v)
    size, positions = q.shape[2], make.random.integers(_TABLE_ROWS, size=len(q))
    width = max(int(size * fraction) // 2 * 2, 2)
    angles = np.outer(np.arange(_TABLE_ROWS), 100 ** -(np.arange(0, width, 2) / width))
    table = (1.1 * np.concatenate([np.cos(angles), np.sin(angles)], 1)).astype(np.float32)
    gains = [make.normal(size, mean=1, deviation=0.3) if norms else None for _ in "qk"]
    rotation = Rotation(
        make.tensor(np.pad(positions, (0, padding)), "int32"),
        make.tensor(table, "float32"),
        *(Norm("rms", _HEAD_EPS, make.tensor(gain)) if norms else None for gain in gains),
        0.1 if norms == "all" else None,
    )
    pairs = zip((q, k), gains, strict=True)
    values = formulas.norm(v, "rms", 0.1) if norms == "all" else Expected(v, 0 * v)
    return rotation, *(formulas.rotation(x, table[positions], gain, _HEAD_EPS) for x, gain in pairs), values


def _side_by_side(*parts):
    return np.concatenate(parts, 1).reshape(len(parts[0]), -1)


def check_rotation(device, dtype, tokens, heads, size, fraction=1.0, norms=False, seed=0):
    label = f"rotation {locals()}"
    make = Inputs(device, dtype, seed)
    q, k, v = (make.normal(tokens, count, size, deviation=2) for count in (*heads, heads[1]))
    rotation, *turned = _rotated(make, q, k, v, fraction, norms)
    result = ops.Rotary(make.tensor(_side_by_side(q, k, v)), Heads(*heads, size), rotation).run()
    assert_matches(result, Expected(*map(_side_by_side, *turned)), dtype, label)


def check_cached_attention(
    device,
    dtype,
    spans,
    heads,
    size,
    fraction=None,
    norms=False,
    scale=None,
    window=None,
    cap=None,
    sinks=False,
    fp8=False,
    seed=0,
    **packing,
):
    """`fraction` is how much of a head is rotated. Places that no sequence has cached hold NaN."""
    label = f"cached attention {locals()}"
    make = Inputs(device, dtype, seed)
    step, layer = Step(make, spans, **packing), seed % _LAYERS
    q, k, v = (make.normal(step.live, count, size) for count in (*heads, heads[1]))
    if fp8:  # some are subnormal there, and one is out of range
        v[..., ::5] /= 64
        v[0, 0, 1] = -1024
    rotation, queries, keys, values = _rotated(make, q, k, v, fraction, norms, step.padding)
    stored_as = float8_e4m3fn if fp8 else NUMPY[dtype]
    before = np.full((step.page_count, _LAYERS, 2, PAGE_TOKENS, heads[1], size), np.nan, np.float32)
    for index, (rows, (cached, new)) in enumerate(zip(step.rows_of, spans, strict=True)):
        page, row = step.places(index, 0, cached)
        history = _history(make, cached, new, queries.values[rows.stop - 1, :: heads[0] // heads[1]], scale, window)
        before[page, layer, :, row] = history.clip(-448, 448).astype(stored_as)
    flat, table = before.reshape(*before.shape[:4], -1), step.table(window)
    pool = get_backend(device).upload(flat.astype(stored_as).view(np.uint8)) if fp8 else make.tensor(flat)
    qkv = make.tensor(with_nan_rows(_side_by_side(q, k, v), step.padding))
    sinks = make.normal(heads[0], deviation=3, dtype="float32") if sinks else None
    scores, cache = Scores(scale, True, window, None, cap, make.tensor(sinks, "float32")), PagedKV(pool, layer, table)
    result = Attention((qkv,), Heads(*heads, size), table.sequences, scores, rotation, cache).run()

    after = (pool.numpy().view(stored_as) if fp8 else pool.numpy()).astype(np.float32).reshape(before.shape)
    page, row = np.concatenate([step.places(index, cached) for index, (cached, _) in enumerate(spans)], 1)
    written = before[page, layer, :, row] = after[page, layer, :, row]
    expected = Expected(*map(_side_by_side, keys, values))
    if fp8:  # half of a step of e4m3
        expected = Expected(
            expected.values.clip(-448, 448), expected.slack + np.maximum(abs(expected.values) / 16, 2**-10)
        )
    assert_matches(make.tensor(written.reshape(step.live, -1)), expected, dtype, f"keys and values of {label}")
    assert np.array_equal(after, before, equal_nan=True), f"{label}: wrote to other places"
    alone = []
    for index, rows in enumerate(step.rows_of):
        page, row = step.places(index)
        stored = after[page, layer, :, row].astype(np.float64).swapaxes(0, 1)
        slack = None if rotation is None else queries.slack[rows]
        alone.append(
            formulas.attention(queries.values[rows], *stored, dtype, True, scale, window, None, slack, cap, sinks)
        )
    expected = Expected(*(np.concatenate(parts).reshape(step.live, -1) for parts in zip(*alone, strict=True)))
    if fp8:  # its codes are multiplied in float16, whatever the dtype, so a tiny weight underflows as it does there
        expected = Expected(expected.values, expected.slack + formulas.FLOOR["float16"])
    assert_matches(result.rows(0, step.live), expected, dtype, label)


def _history(make, cached, new, query, scale, window):
    """Keys and values `[cached, 2, kv head, size]`. A few keys, at the edges and between, draw the last `query`.

    Otherwise the loss of one place among thousands, or the gain of one just outside the window, would not show.
    """
    history = make.random.standard_normal((cached, 2, *query.shape), np.float32)
    oldest = max(cached + new - (window or cached + new), 0)
    places = np.array([oldest - 1, oldest, cached - 1, *make.random.integers(oldest, cached + new, 5)])
    factor = query.shape[1] ** -0.5 if scale is None else scale
    squares = np.maximum((query**2).sum(1, keepdims=True), 1)
    history[places[(places >= 0) & (places < cached)], 0] = query * np.log(cached + 2) / (factor * squares)
    return history


def one_of(*values):
    return st.sampled_from(values)


def cases_of(**arguments):
    return st.fixed_dictionaries({**arguments, "seed": st.integers(0, 2**16)})


def _merged(*strategies):
    return st.tuples(*strategies).map(lambda parts: {key: part[key] for part in parts for key in part})


FLAG = st.booleans()
_ROWS = one_of(1, 1, 2, 4, 8, 16, 64, 129) | st.integers(1, 70)
_WIDTHS = one_of(64, 33, 312, 576, 1, 8, 128, 768, 1024)
_SHAPES = st.fixed_dictionaries({"n": _WIDTHS, "k": _WIDTHS}) | one_of(
    {"n": 312, "k": 3584}, {"n": 3584, "k": 128}, {"n": 50_257, "k": 33}, {"n": 50_257, "k": 64}, {"n": 72, "k": 14_336}
)
_HEADS = one_of((4, 2), (2, 2), (1, 1), (3, 1), (14, 2), (9, 3), (8, 1), (20, 1))
_SIZES = one_of(64, 128, 26, 80, 96, 32, 2, 256, 512, 138)
_NORMS = one_of(False, True, "all")
CACHED = one_of(0, 1, 62, 63, 64, 65, 127, 128, 200, 700)
_DRAFTED = st.integers(2, 8)
_NEW = one_of(1, 1, 2, 15, 63, 64, 65, 130)
SPANS = st.one_of(
    st.lists(st.tuples(CACHED, st.just(1)), min_size=1, max_size=5),
    st.builds(lambda cached, new: [(each, new) for each in cached], st.lists(CACHED, min_size=1, max_size=3), _DRAFTED),
    st.lists(st.tuples(CACHED, _NEW), min_size=1, max_size=4),
    one_of([(4500, 1)], [(3, 1), (2047, 1), (2048, 1)], [(3000, 17), (0, 5)], [(2 * index, 1) for index in range(70)]),
)
PACKING = {
    "spare": one_of(0, 3),
    "padding": one_of(0, 0, 0, 1, 70),
    "order": one_of("shuffled", "consecutive", "shared"),
}

PROJECT = _merged(
    _SHAPES,
    cases_of(
        m=_ROWS,
        kind=one_of("rms", None, "layer"),
        ending=one_of("plain", "gated", "residual", "float32"),
        activation=one_of(None, *ACTIVATIONS),
        bias=FLAG,
        stream=one_of("unit", "spiked", "offset", "faint"),
        padding=one_of(0, 0, 3),
    ),
).map(lambda case: case | {"m": case["m"] % 9 + 1} if case["n"] > 10_000 and case["ending"] != "float32" else case)
FLOAT32_EMBED = cases_of(tokens=_ROWS, width=_WIDTHS | one_of(3584), tables=one_of((50,), (50, 9)))
POST_NORM = cases_of(tokens=_ROWS, width=_WIDTHS | one_of(3840, 8192, 8196), scale=one_of(1.0, 0.375))
GATHER = cases_of(tokens=_ROWS, width=_WIDTHS | one_of(3584), count=_ROWS)
ROTATION = cases_of(tokens=_ROWS, heads=_HEADS, size=_SIZES, fraction=one_of(1.0, 0.75, 0.5, 0.25), norms=_NORMS)
CACHED_ATTENTION = cases_of(
    spans=SPANS,
    heads=_HEADS,
    size=_SIZES,
    fraction=one_of(1.0, None, None, 0.75, 0.25),
    norms=_NORMS,
    cap=one_of(None, None, 2.0, 50.0),
    sinks=FLAG,
    fp8=one_of(False, False, True),
    scale=one_of(None, None, 0.02, 0.5),
    window=one_of(None, None, None, 1, 4, 64, 65, 1000, 2**40),
    **PACKING,
)

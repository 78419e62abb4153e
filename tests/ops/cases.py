"""One function for each op, which runs it on random operands and holds it to its formula.

Each takes the device and dtype first, and has a strategy for its other arguments:
`@given(case=LINEAR)` and `check_linear(device, dtype, **case)`. `layout` is one of those in `inputs.py`.
"""

import math

import numpy as np
from hypothesis import strategies as st

import warpnet as wn
from tests.ops import formulas
from tests.ops.formulas import Expected, assert_matches
from tests.ops.inputs import KERNEL_LAYOUTS, Inputs, with_nan_rows
from warpnet.backends import get_backend
from warpnet.core import ops
from warpnet.core.operands import ACTIVATIONS, POOLING_MODES, Heads, Norm, Rotation, Scores


def _axes(size):
    return size if isinstance(size, tuple) else (size,)


def _join(parts, join):
    return Expected(*map(join, zip(*parts, strict=True)))


def check_linear(
    device, dtype, m, n, k, bias=False, activation=None, residual=False, gated=False, seed=0, layout="plain"
):
    """`m` is a count of rows or a leading shape. The result is `n` wide, so a gated weight has `2 * n` rows."""
    label = f"linear {locals()}"
    make, rows = Inputs(device, dtype, seed, layout), 2 * n if gated else n
    x, weight = make.normal(*_axes(m), k), make.normal(rows, k, deviation=max(k, 1) ** -0.5)
    bias, residual = make.normal(rows) if bias else None, make.normal(*_axes(m), n) if residual else None
    tensors = map(make.tensor, (x, weight, bias))
    result = wn.ops.linear(*tensors, activation=activation, residual=make.tensor(residual), gated=gated)
    assert_matches(result, formulas.linear(x, weight, bias, activation, residual, gated, dtype), dtype, label)


def check_matmul(device, dtype, shapes, seed=0, layout="plain"):
    label = f"matmul {locals()}"
    make = Inputs(device, dtype, seed, layout)
    a, b = (make.normal(*shape) for shape in shapes)
    assert_matches(wn.ops.matmul(make.tensor(a), make.tensor(b)), formulas.matmul(a, b), dtype, label)


def check_activation(device, dtype, name, shape, deviation=3.0, seed=0, layout="plain"):
    label = f"activation {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(*shape, deviation=deviation)
    assert_matches(getattr(wn.ops, name)(make.tensor(x)), formulas.activate(Expected(x), name), dtype, label)


def check_map(device, dtype, shapes, combine="add", activation=None, out_dtype=None, seed=0, layout="plain"):
    """The second shape is None for a Python number."""
    label = f"map {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(*shapes[0])
    other = float(make.normal(dtype="float32")) if shapes[1] is None else make.normal(*shapes[1])
    op = ops.Map(make.tensor(x), combine, other if shapes[1] is None else make.tensor(other), activation, out_dtype)
    expected = formulas.activate(Expected(x + other if combine == "add" else x * other), activation)
    assert_matches(op.run(), expected, out_dtype or dtype, label)


def check_softmax(device, dtype, rows, width, deviation=3.0, mean=0.0, masked=False, seed=0, layout="plain"):
    """`masked` sets to -inf the first row, the last row's first half and a third of the rest."""
    label = f"softmax {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(*_axes(rows), width, deviation=deviation, mean=mean)
    if masked and x.size:
        flat = x.reshape(-1, width)
        flat[make.random.random(flat.shape) < 1 / 3] = flat[0] = flat[-1, : width // 2] = -np.inf
    assert_matches(wn.ops.softmax(make.tensor(x)), formulas.softmax(x), dtype, label)


def check_norm(
    device,
    dtype,
    kind,
    rows,
    width,
    weight=True,
    bias=False,
    residual=False,
    eps=1e-5,
    mean=0.0,
    deviation=1.0,
    seed=0,
    layout="plain",
):
    label = f"norm {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(*_axes(rows), width, mean=mean, deviation=deviation)
    weight, bias = make.normal(width, mean=1) if weight else None, make.normal(width) if bias else None
    residual = make.normal(*x.shape, deviation=deviation) if residual else None
    if kind == "layer":
        result = wn.ops.layer_norm(*map(make.tensor, (x, weight, bias)), eps, residual=make.tensor(residual))
    elif kind == "rms" and bias is None:
        result = wn.ops.rms_norm(make.tensor(x), make.tensor(weight), eps, residual=make.tensor(residual))
    else:
        norm = Norm(kind, eps, make.tensor(weight), make.tensor(bias))
        result = ops.Normalize(make.tensor(x), norm, make.tensor(residual)).run()
    assert_matches(
        result, formulas.norm(x if residual is None else x + residual, kind, eps, weight, bias), dtype, label
    )


def check_embed(device, dtype, tokens, width, tables=(50,), kind=None, seed=0, layout="plain"):
    """`tables` holds each table's number of rows, and `kind` is the norm's."""
    label = f"embed {locals()}"
    make = Inputs(device, dtype, seed, layout)
    lookups = [(make.normal(rows, width), make.random.integers(rows, size=_axes(tokens))) for rows in tables]
    for table, ids in lookups:
        ids.reshape(-1)[-1:] = len(table) - 1
    tensors = tuple((make.tensor(table), make.tensor(ids, "int32")) for table, ids in lookups)
    total, magnitude = sum(table[ids] for table, ids in lookups), sum(abs(table[ids]) for table, ids in lookups)
    if kind is not None:
        weight, bias = make.normal(width, mean=1), make.normal(width) if kind == "layer" else None
        result = ops.Embed(tensors, Norm(kind, 1e-5, make.tensor(weight), make.tensor(bias))).run()
        expected = formulas.norm(total, kind, 1e-5, weight, bias, magnitude)
    elif len(tables) > 1:
        result, expected = ops.Embed(tensors).run(), Expected(total, formulas.NOISE * magnitude)
    else:
        result, expected = wn.ops.embedding(tensors[0][1], tensors[0][0]), Expected(total)
    assert_matches(result, expected, dtype, label)


def check_attention(device, dtype, batch, queries, keys, heads, size, deviation=1.0, seed=0, layout="plain", **options):
    """Dense. `heads` is (query heads, key and value heads); `options` are `causal`, `scale` and `window`."""
    label = f"attention {locals()}"
    make = Inputs(device, dtype, seed, layout)
    q = make.normal(*_axes(batch), queries, heads[0], size, deviation=deviation)
    k, v = (make.normal(*_axes(batch), keys, heads[1], size) for _ in "kv")
    result = wn.ops.attention(*map(make.tensor, (q, k, v)), **options)
    shape = (math.prod(q.shape[:-2]), heads[0] * size)  # a failure then names tokens as rows and heads as columns
    assert result.shape == q.shape, label
    expected = Expected(*(part.reshape(shape) for part in formulas.attention(q, k, v, dtype, **options)))
    assert_matches(result.reshape(shape), expected, dtype, label)


def check_packed_attention(
    device, dtype, lengths, heads, size, padding=0, spare=0, joined=True, reach=None, seed=0, layout="plain", **options
):
    """Sequences of these lengths, then `padding` rows of NaN and room for `spare` more sequences.

    `joined` passes q, k and v as one tensor, and `reach` is that of a relative bias. `options` may also hold a `cap`,
    and whether there are `sinks`. The rest is as `check_attention`.
    """
    label = f"packed attention {locals()}"
    make, live = Inputs(device, dtype, seed, layout), sum(lengths)
    qkv = [make.normal(live, count, size) for count in (heads[0], heads[1], heads[1])]
    bias = None if reach is None else make.normal(heads[0], 2 * reach + 1, dtype="float32")
    flat = [with_nan_rows(x.reshape(live, x.shape[1] * size), padding) for x in qkv]
    tensors = tuple(map(make.tensor, [np.concatenate(flat, 1)] if joined else flat))
    sequences, spans = make.packed(lengths, spare)
    sinks = make.normal(heads[0], deviation=3, dtype="float32") if options.pop("sinks", False) else None
    scores = Scores(bias=make.tensor(bias, "float32"), sinks=make.tensor(sinks, "float32"), **options)
    op = ops.Attention(tensors, Heads(*heads, size), sequences, scores)
    options["sinks"] = sinks
    alone = [formulas.attention(*(x[span] for x in qkv), dtype, relative_bias=bias, **options) for span in spans]
    expected = _join(alone, lambda parts: np.concatenate(parts).reshape(live, heads[0] * size))
    assert_matches(op.run().rows(0, live), expected, dtype, label)


def check_rotary(device, dtype, tokens, heads, size, seed=0, layout="plain"):
    label = f"rotary {locals()}"
    make, turned = Inputs(device, dtype, seed, layout), sum(heads)
    x, positions = make.normal(tokens, turned + heads[1], size), make.random.integers(300, size=tokens)
    angles = np.outer(np.arange(300), 1e4 ** -(np.arange(0, size, 2) / size))
    table = np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    shape = (tokens, x.shape[1] * size)
    operands = make.tensor(positions, "int32"), make.tensor(table, "float32")
    result = ops.Rotary(make.tensor(x.reshape(shape)), Heads(*heads, size), Rotation(*operands)).run()
    parts = [formulas.rotary(x[:, :turned], *np.split(table[positions], 2, 1)), (x[:, turned:], 0 * x[:, turned:])]
    assert_matches(result, _join(parts, lambda part: np.concatenate(part, 1).reshape(shape)), dtype, label)


def check_pool(device, dtype, lengths, width, modes, skip=0, padding=0, spare=0, mean=0.0, seed=0, layout="plain"):
    label = f"pool {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(sum(lengths), width, mean=mean)
    sequences, spans = make.packed(lengths, spare, skip)
    result = ops.Pool(make.tensor(with_nan_rows(x, padding)), sequences, tuple(modes)).run()
    parts = [formulas.pool(x[span], mode, skip) for span in spans for mode in modes]
    expected = _join(parts, lambda part: np.reshape(part, (len(lengths), len(modes) * width)))
    assert_matches(result.rows(0, len(lengths)), expected, "float32", label)


def check_patches(device, dtype, images, height, width, channels, size, as_bytes=True, seed=0, layout="plain"):
    label = f"patches {locals()}"
    make = Inputs(device, "float32", seed, layout)
    pixels = make.random.integers(256, size=(images, height, width, channels), dtype=np.uint8)
    scale, offset = make.normal(channels, deviation=0.01), make.normal(channels)
    tensor = get_backend(device).upload(pixels) if as_bytes else make.tensor(pixels)
    result = ops.Patches(tensor, size, make.tensor(scale), make.tensor(offset), dtype).run()
    assert_matches(result, formulas.patches(pixels, size, scale, offset), dtype, label)


def _of(*values):
    return st.sampled_from(values)


def _cases(**arguments):
    return st.fixed_dictionaries({**arguments, "seed": st.integers(0, 2**16), "layout": _of(*KERNEL_LAYOUTS)})


@st.composite
def _broadcasting_shapes(draw, sizes):
    full = draw(st.lists(sizes, max_size=4))
    return [tuple(draw(_of(size, size, 1)) for size in full[draw(st.integers(0, len(full))) :]) for _ in "ab"]


@st.composite
def _matmul_shapes(draw):
    m, n, k = (draw(_of(17, 1, 8, 33, 64, 65, 129, 0)) for _ in "mnk")
    left, right = draw(_broadcasting_shapes(_of(2, 3, 1)))
    return draw(_of((*left, m, k), (*left, m, k), (k,))), draw(_of((*right, k, n), (*right, k, n), (k,)))


_FLAG = st.booleans()
_ACTIVATION = _of(None, *ACTIVATIONS)
_AROUND_TILES = _of(65, 1, 2, 7, 15, 16, 17, 31, 33, 63, 64, 127, 128, 129, 255, 257, 0)
_ROWS = _of(3, 1, 7, 33, 130, (), (2, 3), (2, 1, 5), 0, (2, 0))
_WIDTHS = _of(33, 1, 2, 7, 8, 31, 32, 255, 256, 257, 312, 384, 768, 1023, 1024, 1025, 2048, 3584, 0)
_LENGTH = _of(65, 1, 2, 15, 17, 63, 64, 127, 128, 129, 200, 0)
_LENGTHS = st.lists(_LENGTH, min_size=1, max_size=5) | _of([5, 5, 5, 9, 9, 0, 0, 5], [64] * 3)
_HEADS = _of((2, 2), (1, 1), (3, 3), (4, 2), (3, 1), (14, 2))
_PACKING = {"lengths": _LENGTHS, "padding": _of(0, 1, 70), "spare": _of(0, 3)}
_ATTENDING = {
    "heads": _HEADS,
    "size": _of(32, 64, 26, 80, 96, 128, 1, 7, 16),
    "causal": _FLAG,
    "scale": _of(None, None, 1.0, 0.0, -0.3),
    "window": _of(None, None, None, 1, 4, 64, 65, 2**40),
}

LINEAR = _cases(
    m=_AROUND_TILES | _ROWS,
    n=_AROUND_TILES | _of(8, 72, 136, 264, 312, 384),
    k=_AROUND_TILES | _of(8, 24, 72, 136, 312, 384, 520),
    bias=_FLAG,
    activation=_ACTIVATION,
    residual=_FLAG,
    gated=_FLAG,
)
MATMUL = _cases(shapes=_matmul_shapes())
ACTIVATION = _cases(name=_of(*ACTIVATIONS), shape=st.tuples(_of(3, 1, 70), _WIDTHS), deviation=_of(3.0, 0.01, 100.0))
MAP = _cases(
    shapes=_broadcasting_shapes(_of(3, 2, 8, 17, 1, 0))
    | _WIDTHS.flatmap(lambda n: _of([(3, n), None], [(3, n), (n,)])),
    combine=_of("add", "multiply"),
    activation=_ACTIVATION,
    out_dtype=_of(None, None, "float32", "float16", "bfloat16"),
)
SOFTMAX = _cases(rows=_ROWS, width=_WIDTHS, deviation=_of(3.0, 0.1, 30.0), mean=_of(0.0, 300.0, -300.0), masked=_FLAG)
NORM = _cases(
    kind=_of("layer", "rms", "l2"),
    rows=_ROWS,
    width=_WIDTHS,
    weight=_FLAG,
    bias=_FLAG,
    residual=_FLAG,
    eps=_of(1e-5, 1e-12, 0.5),
    mean=_of(0.0, 0.0, 1000.0),
    deviation=_of(1.0, 0.01, 300.0),
)
EMBED = _cases(
    tokens=_ROWS, width=_WIDTHS, tables=_of((50,), (1,), (50, 9), (50, 9, 2)), kind=_of(None, "layer", "rms")
)
ATTENTION = _cases(batch=_of(2, 1, 3, (), (2, 2), 0), queries=_LENGTH, keys=_LENGTH, **_ATTENDING)
PACKED_ATTENTION = _cases(joined=_FLAG, reach=_of(None, None, 0, 5, 128), **_PACKING, **_ATTENDING)
ROTARY = _cases(tokens=_LENGTH, heads=_HEADS, size=_of(64, 2, 26, 80, 128))
POOL = _cases(
    width=_WIDTHS,
    modes=st.lists(st.sampled_from(POOLING_MODES), min_size=1, unique=True),
    skip=_of(0, 0, 1, 16),
    mean=_of(0.0, -5.0, 1000.0),
    **_PACKING,
)
PATCHES = _cases(
    images=_of(2, 1, 0),
    height=_of(32, 16, 37),
    width=_of(48, 16, 29),
    channels=_of(3, 1, 4),
    size=_of(16, 1, 4, 14),
    as_bytes=_FLAG,
)

"""As `cases.py`, for the ops and options that decoders use. `packing` holds the other arguments of a `Step`."""

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.ops import formulas
from tests.ops.formulas import Expected, assert_matches
from tests.ops.inputs import Inputs, with_nan_rows
from tests.ops.quantized_cases import random_matrix
from tests.ops.steps import Step
from warpnet.core import ops
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import ACTIVATIONS, Heads, Norm, Rotation, Scores
from warpnet.core.ops import Attention, Linear, Recall, Sample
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


def _rotated(make, q, k, fraction, norms, padding=0):
    """A `Rotation` of about this fraction of each head, if any, and the `Expected` queries and keys."""
    if fraction is None:
        return None, Expected(q, None), Expected(k, 0 * k)
    size, positions = q.shape[2], make.random.integers(_TABLE_ROWS, size=len(q))
    width = max(int(size * fraction) // 2 * 2, 2)
    angles = np.outer(np.arange(_TABLE_ROWS), 100 ** -(np.arange(0, width, 2) / width))
    table = (1.1 * np.concatenate([np.cos(angles), np.sin(angles)], 1)).astype(np.float32)
    gains = [make.normal(size, mean=1, deviation=0.3) if norms else None for _ in "qk"]
    rotation = Rotation(
        make.tensor(np.pad(positions, (0, padding)), "int32"),
        make.tensor(table, "float32"),
        *(Norm("rms", _HEAD_EPS, make.tensor(gain)) if norms else None for gain in gains),
    )
    pairs = zip((q, k), gains, strict=True)
    return rotation, *(formulas.rotation(x, table[positions], gain, _HEAD_EPS) for x, gain in pairs)


def _side_by_side(*parts):
    return np.concatenate(parts, 1).reshape(len(parts[0]), -1)


def check_rotation(device, dtype, tokens, heads, size, fraction=1.0, norms=False, seed=0):
    label = f"rotation {locals()}"
    make = Inputs(device, dtype, seed)
    q, k, v = (make.normal(tokens, count, size, deviation=2) for count in (*heads, heads[1]))
    rotation, *turned = _rotated(make, q, k, fraction, norms)
    result = ops.Rotary(make.tensor(_side_by_side(q, k, v)), Heads(*heads, size), rotation).run()
    assert_matches(result, Expected(*map(_side_by_side, *turned, (v, 0 * v))), dtype, label)


def check_recall(device, dtype, spans, seed=0, **packing):
    """A third of the sequences start with -1, and a third have no slot."""
    label = f"recall {locals()}"
    make = Inputs(device, dtype, seed)
    step = Step(make, spans, **packing)
    ids, wanted, tokens = np.zeros(step.live + step.padding), np.zeros(step.live + step.padding), step.tokens.copy()
    for index, (rows, (cached, new)) in enumerate(zip(step.rows_of, spans, strict=True)):
        ids[rows] = wanted[rows] = make.random.integers(50_257, size=new)
        if (index + seed) % 3 == 0:
            ids[rows.start], wanted[rows.start] = -1, step.latest[step.slots[index]]
        elif (index + seed) % 3 == 1:
            step.slots[index] = -1
        tokens[step.places(index, cached)] = wanted[rows]
    cache, histories = step.operands()
    assert_matches(Recall(make.tensor(ids, "int32"), cache, histories).run(), Expected(wanted), "int32", label)
    assert_array_equal(cache.tokens.numpy(), tokens, label)
    assert_array_equal(cache.latest.numpy(), step.latest, label)


def check_cached_attention(
    device, dtype, spans, heads, size, fraction=None, norms=False, scale=None, window=None, seed=0, **packing
):
    """`fraction` is how much of a head is rotated. Places that no sequence has cached hold NaN."""
    label = f"cached attention {locals()}"
    make = Inputs(device, dtype, seed)
    step, layer = Step(make, spans, **packing), seed % _LAYERS
    q, k, v = (make.normal(step.live, count, size) for count in (*heads, heads[1]))
    rotation, queries, keys = _rotated(make, q, k, fraction, norms, step.padding)
    before = np.full((step.page_count, _LAYERS, 2, PAGE_TOKENS, heads[1], size), np.nan, np.float32)
    for index, (rows, (cached, new)) in enumerate(zip(step.rows_of, spans, strict=True)):
        page, row = step.places(index, 0, cached)
        history = _history(make, cached, new, queries.values[rows.stop - 1, :: heads[0] // heads[1]], scale, window)
        before[page, layer, :, row] = history.astype(NUMPY[dtype])
    cache, histories = step.operands(before.reshape(*before.shape[:4], -1))
    qkv = make.tensor(with_nan_rows(_side_by_side(q, k, v), step.padding))
    result = Attention(
        (qkv,),
        Heads(*heads, size),
        histories.sequences,
        Scores(scale, True, window),
        rotation,
        PagedKV(cache.keys_values, layer, histories),
    ).run()

    after = cache.keys_values.numpy().astype(np.float32).reshape(before.shape)
    page, row = np.concatenate([step.places(index, cached) for index, (cached, _) in enumerate(spans)], 1)
    written = before[page, layer, :, row] = after[page, layer, :, row]
    expected = Expected(*map(_side_by_side, keys, (v, 0 * v)))
    assert_matches(make.tensor(written.reshape(step.live, -1)), expected, dtype, f"keys and values of {label}")
    assert np.array_equal(after, before, equal_nan=True), f"{label}: wrote to other places"
    alone = []
    for index, rows in enumerate(step.rows_of):
        page, row = step.places(index)
        stored = after[page, layer, :, row].astype(np.float64).swapaxes(0, 1)
        slack = None if rotation is None else queries.slack[rows]
        alone.append(formulas.attention(queries.values[rows], *stored, dtype, True, scale, window, q_slack=slack))
    expected = Expected(*(np.concatenate(parts).reshape(step.live, -1) for parts in zip(*alone, strict=True)))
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


def run_sample(device, logits, settings, cached=None, seed=0, unsampled=(), **packing):
    """Each row's token, and the ids that its sequence had seen. `settings` are those of `Step.set_sampling`."""
    make, (count, vocab) = Inputs(device, "float32", seed), logits.shape
    step = Step(make, [(length, 1) for length in cached or [0] * count], **packing)
    for index, (row, setting) in enumerate(zip(logits, settings, strict=True)):
        step.set_sampling(index, **setting)
        pool = [vocab - 1, *np.argsort(-row)[:6:2], *make.random.integers(vocab, size=30)]
        step.tokens[step.places(index)] = make.random.choice(pool, sum(step.spans[index]))
    step.slots[list(unsampled)] = -1
    cache, histories = step.operands()
    padded = with_nan_rows(logits, step.count - count)
    tensor = make.tensor(padded)
    result = Sample(tensor, cache, histories).run()
    assert (result.shape, result.dtype) == ((step.count,), "int32")
    tokens, noted = result.numpy(), step.slots >= 0
    assert not tokens[[*unsampled, *range(count, step.count)]].any()
    step.latest[step.slots[noted]] = tokens[:count][noted].clip(0)
    assert_array_equal(cache.latest.numpy(), step.latest)
    assert_array_equal(cache.tokens.numpy(), step.tokens)
    assert_array_equal(tensor.numpy(), padded.astype(np.float32))
    return tokens[:count], [step.tokens[step.places(index)].tolist() for index in range(count)]


def check_sample(device, dtype, vocab, rows, deviation=3.0, mean=0.0, tied=False, seed=0, **packing):
    """`rows` holds each sequence's cached length and settings, or None for one that samples nothing.

    Logits are multiples of 2^-10, or of 1/2 if `tied`, so that float32 keeps their order and their ties.
    """
    label = f"sample {locals()}"
    random, grid = np.random.default_rng(seed), 2 if tied else 1024
    logits = (random.normal(mean, deviation, (len(rows), vocab)) * grid).round() / grid
    cached, settings = [length for length, _ in rows], [setting or {} for _, setting in rows]
    unsampled = [index for index, (_, setting) in enumerate(rows) if setting is None]
    tokens, seen = run_sample(device, logits, settings, cached, seed, unsampled, **packing)
    for index in set(range(len(rows))) - set(unsampled):
        filters, token = {"temperature": 0.0, **settings[index]}, tokens[index]
        draw = filters.pop("seed", 0), cached[index] + 1
        # A sum of float32 probabilities may put a token that is on a threshold on either side of it.
        surely, possibly = (formulas.sampling_scores(logits[index], seen[index], **filters, leeway=x) for x in _LEEWAY)
        assert 0 <= token < vocab and possibly[token] > -np.inf, f"{label}: row {index} gave the excluded {token}"
        rivals = np.flatnonzero(surely > -20)  # the noise spans less than this
        scores = surely[rivals] + formulas.gumbel_noise(*draw, rivals)
        found = possibly[token] + formulas.gumbel_noise(*draw, [token])[0]
        assert found > scores.max() - 1e-3, f"{label}: row {index} gave {token}, not {rivals[scores.argmax()]}"


_LEEWAY = -2e-5, 2e-5


def _of(*values):
    return st.sampled_from(values)


def _cases(**arguments):
    return st.fixed_dictionaries({**arguments, "seed": st.integers(0, 2**16)})


def _merged(*strategies):
    return st.tuples(*strategies).map(lambda parts: {key: part[key] for part in parts for key in part})


_FLAG = st.booleans()
_ROWS = _of(1, 1, 2, 4, 8, 16, 64, 129) | st.integers(1, 70)
_WIDTHS = _of(64, 33, 312, 576, 1, 8, 128, 768, 1024)
_SHAPES = st.fixed_dictionaries({"n": _WIDTHS, "k": _WIDTHS}) | _of(
    {"n": 312, "k": 3584}, {"n": 3584, "k": 128}, {"n": 50_257, "k": 33}, {"n": 50_257, "k": 64}, {"n": 72, "k": 14_336}
)
_HEADS = _of((4, 2), (2, 2), (1, 1), (3, 1), (14, 2), (9, 3), (8, 1), (20, 1))
_SIZES = _of(64, 128, 26, 80, 96, 32, 2)
_CACHED = _of(0, 1, 62, 63, 64, 65, 127, 128, 200, 700)
_NEW = _of(1, 1, 2, 15, 63, 64, 65, 130)
_SPANS = st.one_of(
    st.lists(st.tuples(_CACHED, st.just(1)), min_size=1, max_size=5),
    st.lists(st.tuples(_CACHED, _NEW), min_size=1, max_size=4),
    _of([(4500, 1)], [(3, 1), (2047, 1), (2048, 1)], [(3000, 17), (0, 5)], [(2 * index, 1) for index in range(70)]),
)
_PACKING = {"spare": _of(0, 3), "padding": _of(0, 0, 0, 1, 70), "order": _of("shuffled", "consecutive", "shared")}
_SETTINGS = st.fixed_dictionaries(
    {
        "temperature": _of(1.0, 0.0, 0.7, 0.01, 5.0),
        "top_k": _of(0, 0, 1, 2, 50, 1500, 2**31 - 1),
        "top_p": _of(1.0, 1.0, 0.9, 0.5, 0.999, 1e-6),
        "min_p": _of(0.0, 0.0, 0.05, 0.5, 1.0),
        "penalty": _of(1.0, 1.0, 1.25, 4.0, 0.5),
        "seed": st.integers(0, 2**64 - 1),
    }
)

PROJECT = _merged(
    _SHAPES,
    _cases(
        m=_ROWS,
        kind=_of("rms", None, "layer"),
        ending=_of("plain", "gated", "residual", "float32"),
        activation=_of(None, *ACTIVATIONS),
        bias=_FLAG,
        stream=_of("unit", "spiked", "offset", "faint"),
        padding=_of(0, 0, 3),
    ),
).map(lambda case: case | {"m": case["m"] % 9 + 1} if case["n"] > 10_000 and case["ending"] != "float32" else case)
FLOAT32_EMBED = _cases(tokens=_ROWS, width=_WIDTHS | _of(3584), tables=_of((50,), (50, 9)))
ROTATION = _cases(tokens=_ROWS, heads=_HEADS, size=_SIZES, fraction=_of(1.0, 0.75, 0.5, 0.25), norms=_FLAG)
RECALL = _cases(spans=_SPANS, **_PACKING)
CACHED_ATTENTION = _cases(
    spans=_SPANS,
    heads=_HEADS,
    size=_SIZES,
    fraction=_of(1.0, None, None, 0.75, 0.25),
    norms=_FLAG,
    scale=_of(None, None, 0.02, 0.5),
    window=_of(None, None, None, 1, 4, 64, 65, 1000, 2**40),
    **_PACKING,
)
SAMPLE = _cases(
    vocab=_of(1000, 50_257, 1, 2, 33, 4096, 151_936),
    rows=st.lists(st.tuples(_CACHED | _of(3000), _SETTINGS | _SETTINGS | st.none()), min_size=1, max_size=4),
    deviation=_of(3.0, 0.1, 20.0),
    mean=_of(0.0, -100.0, 20.0),
    tied=_FLAG,
    **_PACKING,
)

"""Each op in float64, written apart from the backends, with the error that a right kernel may make.

Inputs are rounded to the dtype before a formula sees them, so only two errors are allowed. The result may be one step
of its dtype away: half for its rounding, half for a value that float32 noise took across a rounding boundary. And
float32 arithmetic may add `NOISE` times the magnitudes that went into an element, which is its `slack`.
"""

import math
from typing import NamedTuple

import numpy as np

STEP = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7, "int32": 0.0}
# float16 has coarse subnormals; the others' may be flushed to zero.
FLOOR = {"float32": 2.0**-126, "float16": 2.0**-24, "bfloat16": 2.0**-126, "int32": 0.0}
# Eight float32 steps: room for sums of mixed signs in any order, tensor cores' truncated sums and the hardware's exp
# and rsqrt. TF32 inputs, 16-bit sums and one GELU in place of the other all exceed it.
NOISE = 2.0**-20
_STEEPEST = 1.13  # no activation has a greater slope, so none grows an error by more

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
ACTIVATIONS = {
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu": lambda x: np.where(x < 0, 0.0, x),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
}


class Expected(NamedTuple):
    """The true values, and how far float32 arithmetic may move each."""

    values: np.ndarray
    slack: np.ndarray | float = 0.0


def assert_matches(tensor, expected, dtype, label=""):
    """Fail unless `tensor` is `expected` in `dtype`, saying where the wrong elements lie."""
    want = np.asarray(expected.values)
    assert (tensor.shape, tensor.dtype) == (want.shape, dtype), f"{label}: got {tensor}, not {want.shape} {dtype}"
    got = tensor.numpy().astype(np.float64)
    allowed = STEP[dtype] * abs(want) + FLOOR[dtype] + expected.slack
    wrong = ~(abs(got - want) <= allowed)
    if wrong.any():
        raise AssertionError(f"{label}: {_describe(*np.atleast_1d(got, want, allowed, wrong))}")


def _describe(got, want, allowed, wrong):
    with np.errstate(all="ignore"):
        excess = np.where(wrong, np.nan_to_num(abs(got - want) / allowed, nan=np.inf), 0)
    worst = tuple(map(int, np.unravel_index(excess.argmax(), got.shape)))
    grid = wrong.reshape(-1, got.shape[-1])
    return (
        f"{wrong.sum()} of {wrong.size} elements ({wrong.mean():.1%}) of shape {got.shape} are wrong, of which "
        f"{(~np.isfinite(got[wrong])).sum()} are not finite and {(got[wrong] == 0).sum()} are zero; the worst, at "
        f"{worst}, is {got[worst]:.8g} for {want[worst]:.8g}, {excess[worst]:.3g} times the tolerance; "
        f"wrong rows {_ranges(grid.any(1))}; wrong columns {_ranges(grid.any(0))}"
    )


def _ranges(flags, most=8):
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    text = ", ".join(f"{start}:{stop}" for start, stop in edges[:most])
    return text if len(edges) <= most else f"{text} and {len(edges) - most} more ranges up to {edges[-1, 1]}"


def activate(x, name):
    """`x` is an `Expected`, whose slack carries over."""
    if name is None:
        return x
    return Expected(ACTIVATIONS[name](x.values), _STEEPEST * x.slack + NOISE * (0.25 + abs(x.values)))


def matmul(a, b):
    return Expected(a @ b, NOISE * (abs(a) @ abs(b)))


def _plus(x, term):
    return x if term is None else Expected(x.values + term, x.slack + NOISE * abs(term))


def _inexact_matmul(a, a_slack, b, dtype):
    """`a` is within `a_slack` of its true value, and then perhaps rounded to `dtype`.

    Rounding errors are independent, so their sum is held to six deviations where that is less than the worst case.
    """
    values, slack = matmul(a, b)
    if a_slack is None:
        return Expected(values, slack)
    half_steps = STEP[dtype] / 2 * abs(a) + FLOOR[dtype]
    rounding = np.minimum(half_steps @ abs(b), 6 * np.sqrt(half_steps**2 / 3 @ b**2))
    return Expected(values, slack + rounding + a_slack @ abs(b))


def linear(x, weight, bias, activation, residual, gated, dtype, x_slack=None):
    """`x_slack` is given where the op computes `x` itself."""
    y = _plus(_inexact_matmul(x, x_slack, weight.T, dtype), bias)
    if not gated:
        return _plus(activate(y, activation), residual)
    # Gating may be a second kernel, which reads both projections rounded to the dtype.
    slack = y.slack + STEP[dtype] / 2 * abs(y.values) + FLOOR[dtype]
    gate, up = map(Expected, np.split(y.values, 2, -1), np.split(slack, 2, -1))
    gate = activate(gate, activation)
    slack = gate.slack * abs(up.values) + (abs(gate.values) + gate.slack) * up.slack
    return _plus(Expected(gate.values * up.values, slack), residual)


def softmax(x):
    seen = x > -np.inf
    total = np.logaddexp.reduce(x, axis=-1, keepdims=True, initial=-np.inf)
    x, total = np.where(seen, x, 0), np.where(seen, total, 0)
    weights = np.exp(x - total) * seen
    return Expected(weights, NOISE * weights * (1 + abs(x) + abs(total)))  # an exponent's error is relative in exp


def norm(x, kind, eps, weight=None, bias=None, magnitude=None):
    """`magnitude` is the sum of the absolute terms, if `x` is a sum."""
    width = max(x.shape[-1], 1)
    magnitude = abs(x) if magnitude is None else magnitude
    if kind == "layer":
        x = x - x.sum(-1, keepdims=True) / width
        magnitude = magnitude + magnitude.sum(-1, keepdims=True) / width
    length = np.linalg.norm(x, axis=-1, keepdims=True)
    gain = 1 / np.maximum(length, eps) if kind == "l2" else (length**2 / width + eps) ** -0.5
    gain = gain if weight is None else gain * weight
    return _plus(Expected(x * gain, NOISE * magnitude * abs(gain)), bias)


def attention(
    q, k, v, dtype, causal=False, scale=None, window=None, relative_bias=None, q_slack=None, cap=None, sinks=None
):
    """Over `[..., tokens, heads, size]`. `q_slack` is given where the op computes `q` itself."""
    (queries, heads, size), keys = q.shape[-3:], k.shape[-3]
    q, k, v = (np.repeat(x, heads // x.shape[-2], axis=-2).swapaxes(-2, -3) for x in (q, k, v))
    scaled_keys = k.swapaxes(-1, -2) * (size**-0.5 if scale is None else scale)
    scores = _inexact_matmul(q, None if q_slack is None else q_slack.swapaxes(-2, -3), scaled_keys, dtype)
    if cap is not None:
        scores = Expected(cap * np.tanh(scores.values / cap), scores.slack + NOISE * cap)
    key, query = np.meshgrid(np.arange(keys), np.arange(queries) + keys - queries)
    if relative_bias is not None:
        reach = (relative_bias.shape[1] - 1) // 2
        scores = _plus(scores, relative_bias[:, np.clip(key - query + reach, 0, 2 * reach)])
    visible = key <= query if causal else np.ones_like(key, bool)
    if window is not None:
        visible &= (query - window < key) & (key < query + window)
    masked = np.where(visible, scores.values, -np.inf)
    sunk = np.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (*masked.shape[:-1], 1))
    weights = softmax(np.concatenate([sunk, masked], -1)).values[..., 1:]
    # Tensor cores read the weights rounded to the dtype; an error in the scores is a relative one in the weights.
    relative = STEP[dtype] + NOISE + 2 * scores.slack.max(-1, keepdims=True, initial=0)
    return Expected((weights @ v).swapaxes(-2, -3), (relative * (weights @ abs(v))).swapaxes(-2, -3))


def rotary(x, cos, sin):
    """`x` is `[tokens, heads, size]`; each pair of elements turns as one complex number."""
    half = x.shape[-1] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * (cos + 1j * sin)[:, None]
    return Expected(np.concatenate([turned.real, turned.imag], -1), NOISE * np.tile(abs(turned), 2))


def rotation(x, rows, gain=None, eps=0.0):
    """`x` is `[tokens, heads, size]`: an RMS norm if there is a `gain`, then a turn of as much as `rows` is wide."""
    x, slack = Expected(x, 0 * x) if gain is None else norm(x, "rms", eps, gain)
    width = rows.shape[1]
    turned = rotary(x[..., :width], *np.split(rows, 2, 1))
    turned = turned._replace(slack=turned.slack * (1 if gain is None else 2))
    return Expected(*(np.concatenate([a, b[..., width:]], -1) for a, b in zip(turned, (x, slack), strict=True)))


def sampling_scores(logits, seen, temperature, top_k=0, top_p=1.0, min_p=0.0, penalty=1.0, leeway=0.0):
    """Log-probabilities up to a constant, and -inf for tokens filtered out. `leeway` moves the thresholds outwards."""
    x, penalty = logits.astype(np.float32), np.float32(penalty)  # which logits tie depends on the rounding here
    for token in set(seen):
        x[token] = x[token] / penalty if x[token] > 0 else x[token] * penalty
    if temperature == 0:
        return np.where(np.arange(len(x)) == x.argmax(), 0, -np.inf)
    z = (x.astype(np.float64) - x.max()) / temperature
    levels, level_of, counts = np.unique(-z, return_inverse=True, return_counts=True)
    kept = counts.cumsum() - counts < (top_k or np.inf)
    mass = np.exp(-levels) * counts * kept
    kept &= (mass.cumsum() - mass) / mass.sum() < (top_p + leeway if top_p < 1 else np.inf)
    kept &= np.exp(-levels) >= min_p * (1 - leeway)
    kept[0] = True
    return np.where(kept[level_of], z, -np.inf)


def gumbel_noise(seed, length, tokens):
    """What the draw adds to the scores of these tokens."""

    def mix(x):
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            x = (x ^ x >> shift) * factor % 2**64
        return x

    start = mix(seed)
    hashes = [mix((start + (length * 2**32 + token) * 0x9E3779B97F4A7C15) % 2**64) for token in map(int, tokens)]
    return -np.log(-np.log([(bits // 2**41 + 0.5) / 2**23 for bits in hashes]))


def pool(tokens, mode, skip):
    """One sequence's row."""
    kept = tokens[skip:]
    count = len(kept)
    if not count:
        return Expected(*np.zeros((2, tokens.shape[1])))
    if mode == "max":
        return Expected(kept.max(0), np.zeros(tokens.shape[1]))
    places = np.arange(1, len(tokens) + 1)[skip:]
    weights = {
        "first": places == places[0],
        "last": places == places[-1],
        "mean": np.full(count, 1 / count),
        "mean_sqrt_len": np.full(count, count**-0.5),
        "weighted_mean": places / places.sum(),
    }
    values, slack = matmul(weights[mode].astype(np.float64), kept)
    # A column's terms may share a sign, and then a running sum's error grows as the root of their count.
    return Expected(values, slack * max(1, math.sqrt(count) / 8))


def patches(pixels, size, scale, offset):
    rows = []
    for image in pixels * scale + offset:
        rows.append(np.zeros(size * size * len(scale)))
        for top in range(0, image.shape[0] - size + 1, size):
            lefts = range(0, image.shape[1] - size + 1, size)
            rows.extend(image[top : top + size, left : left + size].ravel() for left in lefts)
    values = np.reshape(rows, (len(rows), size * size * len(scale)))
    return Expected(values, NOISE * (abs(values) + 2 * abs(offset).max()))

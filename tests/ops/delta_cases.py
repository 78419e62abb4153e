"""As `cases.py`, for gated DeltaNet and attention's output gate."""

import numpy as np
from hypothesis import strategies as st

from tests.ops.formulas import NOISE, Expected, assert_matches
from tests.ops.inputs import Inputs, with_nan_rows
from warpnet.core.operands import Heads, Norm, Sequences
from warpnet.core.ops.delta import GatedDelta
from warpnet.core.ops.gates import ApplyGates, DropGates
from warpnet.core.recurrence import DeltaHeads, Slots, SlotState

_EPS = 1e-5
# Of a token's results, against their size. Tensor cores take the matrix, the keys and the corrections in 16 bits.
_TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Layer:
    """Random weights. Heads forget within one token to a few hundred; `alike` makes all keys nearly the same."""

    def __init__(self, device, dtype, heads, seed=0, split=False, alike=False):
        self.make, self.heads, self.split = Inputs(device, dtype, seed), DeltaHeads(*heads), split
        make, heads = self.make, self.heads
        self.mean = 3 * make.normal(heads.convolved) if alike else 0
        self.filters = make.normal(heads.taps, heads.convolved, deviation=0.6)
        self.log_rates = make.random.permutation(np.linspace(-6, 3, heads.count)).astype(np.float32)
        self.step_bias, self.gain = make.normal(heads.count), make.normal(heads.size, mean=1, deviation=0.3)
        *self.weights, gain = (
            make.tensor(x, "float32") for x in (self.filters, self.log_rates, self.step_bias, self.gain)
        )
        self.norm = Norm("rms", _EPS, gain)

    def inputs(self, rows):
        heads = self.heads
        x = self.make.normal(rows, heads.convolved + heads.count * (heads.size + 2))
        x[:, : heads.convolved] += self.mean
        return self.make.tensor(x).numpy().astype(np.float64)

    def run(self, x, sequences, state=None):
        parts = np.split(x, [-2 * self.heads.count], axis=1) if self.split else [x]
        tensors = tuple(self.make.tensor(np.ascontiguousarray(part)) for part in parts)
        result = GatedDelta(tensors, self.heads, sequences, *self.weights, self.norm, state).run()
        return result.numpy().astype(np.float64)

    def formula(self, x):
        """Token by token, in float64."""
        heads, rows = self.heads, len(x)
        mixed, z, b, a = np.split(x, np.cumsum([heads.convolved, heads.count * heads.size, heads.count]), axis=1)
        mixed = np.pad(mixed, ((heads.taps - 1, 0), (0, 0)))
        mixed = sum(mixed[tap : tap + rows] * self.filters[tap] for tap in range(heads.taps))
        q, k, v = np.split(mixed * _sigmoid(mixed), np.cumsum([heads.key_count * heads.key_size] * 2), axis=1)
        shares, keys = heads.count // heads.key_count, np.arange(heads.key_count)
        keys = np.tile(keys, shares) if heads.tiled else np.repeat(keys, shares)
        q, k = (each.reshape(rows, heads.key_count, heads.key_size)[:, keys] for each in (q, k))
        q, k = (each / np.sqrt((each**2).sum(2, keepdims=True) + 1e-6) for each in (q, k))
        decay = np.exp(-np.exp(self.log_rates.astype(np.float64)) * np.log1p(np.exp(a + self.step_bias)))
        v = v.reshape(rows, heads.count, heads.size)
        matrix, out = np.zeros((heads.count, heads.key_size, heads.size)), np.zeros(v.shape)
        for t in range(rows):
            matrix *= decay[t, :, None, None]
            matrix += k[t, :, :, None] * (_sigmoid(b[t])[:, None, None] * (v[t, :, None] - k[t, :, None] @ matrix))
            out[t] = (q[t, :, None] @ matrix)[:, 0] / heads.key_size**0.5
        out *= self.gain / np.sqrt((out**2).mean(2, keepdims=True) + _EPS)
        return out.reshape(z.shape) * z * _sigmoid(z)

    def assert_close(self, found, wanted, label):
        errors = np.sqrt(((found - wanted) ** 2).mean(1) / np.maximum((wanted**2).mean(1), 0.1))
        wrong = np.flatnonzero(~(errors < _TOLERANCE[self.make.dtype]))
        assert not len(wrong), f"{label}: {len(wrong)} rows, {wrong[:12]}, are off by {errors[wrong[:12]]}"


def check_gated_delta(device, dtype, lengths, heads, even=False, padding=0, spare=0, **options):
    """Without state. `even` gives every sequence the first length, and no table."""
    label = f"gated delta {locals()}"
    layer = Layer(device, dtype, heads, **options)
    lengths = [max(lengths[0], 1)] * len(lengths) if even else lengths
    sequences, rows = layer.make.packed(lengths, spare)
    x = layer.inputs(sum(lengths))
    found = layer.run(x, Sequences(len(lengths))) if even else layer.run(with_nan_rows(x, padding), sequences)
    for span in rows:
        layer.assert_close(found[span], layer.formula(x[span]), label)


class _Run:
    """Steps on slots that start as NaN. `tokens` has each sequence's inputs so far."""

    def __init__(self, layer, slots, most_drafts, label):
        self.layer, self.most_drafts, self.label, self.tokens = layer, most_drafts, label, {}
        shape = slots, 2, layer.heads.count, layer.heads.record_size(most_drafts)
        self.pool = layer.make.tensor(np.full(shape, np.nan, np.float32), "float32")

    def step(self, rows, slots=(), drafts=0, even=False):
        """`rows` has the count of new rows for each sequence, which is named by its own slot."""
        layer, make, slots = self.layer, self.layer.make, {own: Slots(own, own) for own in rows} | dict(slots)
        new = [layer.inputs(count) for count in rows.values()]
        for own, x in zip(rows, new, strict=True):
            self.tokens[own] = np.concatenate([self.tokens.get(own, x[:0]), x])
        sequences, spans = make.packed(list(rows.values()), spare=1)
        lengths = make.tensor([len(self.tokens[own]) for own in rows] + [0], "int32")
        table = make.tensor([*(slots[own].row for own in rows), Slots(0, 0).row], "int32")
        found = layer.run(
            with_nan_rows(np.concatenate(new), len(new[0]) if even else 3),
            Sequences(len(rows) + 1) if even else sequences,
            SlotState(self.pool, 1, self.most_drafts, lengths, table, drafts),
        )
        for (own, count), span in zip(rows.items(), spans, strict=True):
            label = f"{self.label}, at {len(self.tokens[own])} of {own} in {rows}"
            layer.assert_close(found[span], layer.formula(self.tokens[own])[-count:], label)


def check_delta_steps(device, dtype, heads, first, second, drafts=0, accepted=0, **options):
    """Prompts in two chunks with snapshots, sequences that start from those, and decodes with drafts."""
    label = f"delta steps {locals()}"
    run = _Run(Layer(device, dtype, heads, **options), 6, drafts, label)
    accepted = min(accepted, drafts)
    run.step({3: first, 0: 1})
    marks = tuple(zip([place for place in (64, 128) if first < place <= first + second], (1, 4), strict=False))
    run.step({0: 1, 3: second}, {3: Slots(3, 3, marks)})
    for (place, source), own, count in zip(marks, (2, 5), (20, 2), strict=False):
        run.tokens[own] = run.tokens[3][:place]
        run.step({3: 1, own: count}, {own: Slots(own, source)})
    for _ in range(2):  # as a network checks its drafts
        run.step({3: 1 + drafts, 0: 1 + drafts}, drafts=drafts, even=True)
        run.tokens[3] = run.tokens[3][: len(run.tokens[3]) - drafts + accepted]
    for done in range(drafts + 1):  # as a draft model makes them
        run.step({0: 1, 3: 1}, drafts=done, even=True)
    run.tokens[0] = run.tokens[0][: len(run.tokens[0]) - drafts + accepted]
    run.step({0: 1, 3: 1})
    assert np.isnan(run.pool.numpy()[:, 0]).all(), f"{label}: another layer's state has changed"


def check_gates(device, dtype, rows, heads, size, seed=0):
    label = f"gates {locals()}"
    make, (count, kv_count) = Inputs(device, dtype, seed), heads
    pairs, rest = make.normal(rows, count, 2, size, deviation=3), make.normal(rows, 2 * kv_count * size)
    projected, mixed = make.tensor(np.hstack([pairs.reshape(rows, -1), rest])), make.normal(rows, count * size)
    heads, (queries, gates) = Heads(count, kv_count, size), (pairs[:, :, index].reshape(rows, -1) for index in (0, 1))
    assert_matches(DropGates(projected, heads).run(), Expected(np.hstack([queries, rest]), 0), dtype, label)
    gated = ApplyGates(projected, heads, make.tensor(mixed)).run()
    wanted = mixed * _sigmoid(gates)
    assert_matches(gated, Expected(wanted, NOISE * np.abs(wanted)), dtype, label)


_HEADS = st.builds(
    lambda counts, sizes, taps, tiled: (*counts, *sizes, taps, tiled),
    st.sampled_from([(1, 1), (4, 1), (4, 2), (3, 1)]),
    st.sampled_from([(128, 128), (128, 128), (16, 32), (24, 10), (7, 13)]),
    st.sampled_from([4, 4, 1, 2, 3]),
    st.booleans(),
)
_OPTIONS = {"heads": _HEADS, "seed": st.integers(0, 99), "split": st.booleans(), "alike": st.booleans()}
_LENGTHS = st.sampled_from([1, 2, 3, 8, 9, 17, 62, 63, 64, 65, 130])
GATED_DELTA = st.fixed_dictionaries(
    {
        **_OPTIONS,
        "lengths": st.builds(lambda first, rest: [first, *rest], _LENGTHS, st.lists(_LENGTHS | st.just(0), max_size=2)),
        "even": st.booleans(),
        "padding": st.integers(0, 70),
        "spare": st.integers(0, 2),
    }
)
DELTA_STEPS = st.fixed_dictionaries(
    {
        **_OPTIONS,
        "first": _LENGTHS,
        "second": _LENGTHS,
        "drafts": st.sampled_from([0, 1, 3, 7]),
        "accepted": st.integers(0, 7),
    }
)
GATES = st.fixed_dictionaries(
    {
        "rows": st.integers(1, 40),
        "heads": st.sampled_from([(1, 1), (4, 2), (3, 1)]),
        "size": st.sampled_from([2, 26, 64, 256]),
        "seed": st.integers(0, 99),
    }
)

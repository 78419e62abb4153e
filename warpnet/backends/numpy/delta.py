"""What gated DeltaNet and attention's output gate compute."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from warpnet.backends.numpy.rows import Read, normalize, spans, upcast
from warpnet.core.dtypes import Array
from warpnet.core.ops.delta import L2_EPS, GatedDelta
from warpnet.core.ops.gates import ApplyGates, DropGates
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.recurrence import DeltaHeads


def drop_gates(op: DropGates, read: Read) -> Array:
    """The columns that are not gates."""
    x, count = read(op.projected).reshape(op.projected.shape[0], -1, op.heads.size), op.heads.count
    return np.concatenate([x[:, : 2 * count : 2], x[:, 2 * count :]], axis=1)


def apply_gates(op: ApplyGates, read: Read) -> Array:
    """The gated heads."""
    gates = read(op.projected).reshape(op.projected.shape[0], -1, op.heads.size)[:, 1 : 2 * op.heads.count : 2]
    gated: Array = upcast(read(op.mixed)).reshape(gates.shape) * _sigmoid(upcast(gates))
    return gated


def gated_delta(op: GatedDelta, read: Read) -> Array:
    """Each sequence in turn."""
    heads, state = op.heads, op.state
    x = np.concatenate([upcast(read(tensor)) for tensor in op.inputs], axis=1)
    out = np.zeros((len(x), heads.count, heads.size), np.float32)
    for number, span in enumerate(spans(op.sequences, len(x), read)):
        length = int(read(state.lengths)[number]) if state else span.stop - span.start
        if length and span.stop > span.start:
            out[span] = _sequence(op, read, number, x[span][:, _columns(heads)].swapaxes(0, 1), length)
    z = x[:, heads.convolved : -2 * heads.count].reshape(-1, heads.size)
    gated: Array = normalize(out.reshape(z.shape), op.norm, read) * z * _sigmoid(z)
    return gated


def _sequence(op: GatedDelta, read: Read, number: int, brought: Array, length: int) -> Array:
    """The results, before their norm, of a sequence that brings `[heads, rows, channels]` and is then this long."""
    heads, state, before = op.heads, op.state, op.heads.taps - 1
    start = first = length - brought.shape[1]
    matrix = np.zeros((heads.count, heads.size, heads.key_size), np.float32)
    earlier, targets = np.zeros((heads.count, before, heads.channels), np.float32), []
    if state:
        own, source, *snapshots = read(state.slots)[number].tolist()
        records = read(state.pool)[:, state.layer]
        targets = [(length - state.drafts, own), *zip(snapshots[::2], snapshots[1::2], strict=True)]
        if start:
            stored, noted, settled = _parts(records[source], heads, state.most_drafts)
            first = min(max(int(settled[0]), start - state.most_drafts, 0), start)
            matrix, earlier = stored.copy(), noted[:, : before + start - first]
    inputs = np.concatenate([earlier, brought], axis=1)  # from place `first - before` on

    def keep(place: int) -> None:
        for slot in (slot for wanted, slot in targets if wanted == place > 0):
            assert state
            stored, noted, settled = _parts(records[slot], heads, state.most_drafts)
            latest = inputs[:, place - first :][:, : before + state.drafts]
            stored[:], noted[:, : latest.shape[1]], settled[:] = matrix, latest, place

    ends = {first, length, *range(0, length, PAGE_TOKENS), *(place for place, _ in targets)}
    results = []
    keep(first)
    for begin, end in pairwise(sorted(place for place in ends if place >= first)):
        results.append(_chunk(op, read, matrix, inputs[:, begin - first : end - first + before]))
        keep(end)
    return np.concatenate(results, axis=1)[:, start - first :].swapaxes(0, 1)


def _chunk(op: GatedDelta, read: Read, matrix: Array, inputs: Array) -> Array:
    """Takes some tokens into `matrix` at once. `inputs` begins with the `taps - 1` rows before them.

    Each token's correction depends on those of the tokens before it, which makes a triangular system of equations.
    """
    heads, columns = op.heads, _columns(op.heads)[:, :-2]
    count = inputs.shape[1] - heads.taps + 1
    taps = enumerate(read(op.filters)[:, columns, None].swapaxes(2, 3))
    mixed = np.sum([inputs[:, tap : tap + count, :-2] * weights for tap, weights in taps], axis=0)
    q, k, v = np.split(mixed * _sigmoid(mixed), [heads.key_size, 2 * heads.key_size], axis=2)
    q, k = (x / np.sqrt(np.vecdot(x, x)[..., None] + L2_EPS) for x in (q, k))
    beta = _sigmoid(inputs[:, -count:, -2:-1])
    steps = np.logaddexp(0, inputs[:, -count:, -1] + read(op.step_bias)[:, None])
    logs = np.cumsum(-np.exp(read(op.log_rates))[:, None] * steps, axis=1, dtype=np.float64)[..., None]
    # How much is left, at each token, of the matrix, and of what each earlier token added.
    left = np.exp(logs).astype(np.float32)
    between = np.tril(np.exp(np.minimum(logs - logs.mT, 0))).astype(np.float32)
    corrections = beta * (v - left * (k @ matrix.mT))
    overlaps = beta * between * (k @ k.mT)
    for row in range(1, count):
        corrections[:, row : row + 1] -= overlaps[:, row : row + 1, :row] @ corrections[:, :row]
    results: Array = left * (q @ matrix.mT) + (between * (q @ k.mT)) @ corrections
    matrix *= left[:, -1:]
    matrix += (corrections.mT * between[:, -1:]) @ k
    results *= heads.key_size**-0.5
    return results


@lru_cache(maxsize=8)
def _columns(heads: DeltaHeads) -> Array:
    """For each value head, the column of the op's inputs that is each of its channels."""
    head, keys = np.arange(heads.count)[:, None], heads.key_count * heads.key_size
    key_head = head % heads.key_count if heads.tiled else head // (heads.count // heads.key_count)
    query = key_head * heads.key_size + np.arange(heads.key_size)
    b = heads.convolved + heads.count * heads.size + head
    return np.hstack([query, keys + query, 2 * keys + head * heads.size + np.arange(heads.size), b, b + heads.count])


def _parts(records: Array, heads: DeltaHeads, drafts: int) -> tuple[Array, Array, Array]:
    """Views of the matrices, the inputs and the places in the records of one layer."""
    size, rows = heads.size * heads.key_size, heads.taps - 1 + drafts
    end = size + rows * heads.channels
    matrices = records[:, :size].reshape(heads.count, heads.size, heads.key_size)
    return matrices, records[:, size:end].reshape(heads.count, rows, heads.channels), records[:, end]


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result

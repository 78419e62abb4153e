"""Packed batches: sequences laid end to end in one int32 array, so that a step costs one upload."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import STARTS, Sequences
from warpnet.core.tensor import Tensor

_MOST_CACHED_TOKENS = 16384


class Capacity(NamedTuple):
    """The most tokens and sequences that a packed array holds."""

    tokens: int
    sequences: int


class Batch(NamedTuple):
    """A packed array as a model sees it. Padding tokens have id, position and type 0, and are in no sequence."""

    ids: Tensor
    positions: Tensor
    types: Tensor
    sequences: Sequences


def round_up(count: int, smallest_step: int = 1) -> int:
    """`count` rounded up to one of eight sizes per doubling, which adds at most an eighth once steps exceed 1."""
    step = max(smallest_step, 1 << max((count - 1).bit_length() - 4, 0))
    return -(-count // step) * step


def bucket(tokens: int, sequences: int) -> Capacity:
    """The capacity whose graph serves a batch of this size."""
    return Capacity(round_up(tokens, 16 if tokens <= 128 else 64), 1 << (sequences - 1).bit_length())


def _frame(lengths: Sequence[int], padded: bool, pool_skip: int) -> tuple[Capacity, Array]:
    """A packed array with everything but its token ids filled in."""
    live, count = sum(lengths), len(lengths)
    capacity = bucket(live, count) if padded else Capacity(live, count)
    room = capacity.tokens
    array = np.zeros(3 * room + STARTS + capacity.sequences + 1, np.int32)
    table = array[3 * room :]
    table[: STARTS + count + 1] = (count, max(lengths), pool_skip, 0, *accumulate(lengths))
    array[room : room + live] = np.arange(live, dtype=np.int32) - np.repeat(table[STARTS : STARTS + count], lengths)
    return capacity, array


@lru_cache(maxsize=64)
def _even_frame(count: int, length: int, padded: bool, pool_skip: int) -> tuple[Capacity, Array]:
    """Copying this is several times faster than building it, which shows when a pass takes 0.1 ms."""
    return _frame([length] * count, padded, pool_skip)


def pack(
    ids: Array,
    lengths: Sequence[int],
    *,
    padded: bool,
    positions: Array | None = None,
    types: Array | None = None,
    pool_skip: int = 0,
) -> tuple[Capacity, Array]:
    """Pack the concatenated `ids` of sequences of these lengths, in a bucket if `padded`.

    Positions count from 0 in each sequence unless they are given, and types are 0.
    """
    live, count = len(ids), len(lengths)
    if lengths.count(lengths[0]) == count and live <= _MOST_CACHED_TOKENS:
        capacity, frame = _even_frame(count, lengths[0], padded, pool_skip)
        array = frame.copy()
    else:
        capacity, array = _frame(lengths, padded, pool_skip)
    room = capacity.tokens
    array[:live] = ids
    if positions is not None:
        array[room : room + live] = positions
    if types is not None:
        array[2 * room : 2 * room + live] = types
    return capacity, array


def unpack(capacity: Capacity, packed: Tensor) -> Batch:
    """Views of the parts of an array made by `pack`."""
    room = capacity.tokens
    ids, positions, types = (packed.rows(part * room, (part + 1) * room) for part in range(3))
    return Batch(ids, positions, types, Sequences(capacity.sequences, packed.rows(3 * room, packed.shape[0])))

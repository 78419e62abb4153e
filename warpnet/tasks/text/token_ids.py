"""Token ids that a caller supplies: lists of ints, 1-D arrays, or one 2-D array."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import InputError, InputTypeError
from warpnet.tasks.faults import blame, context_length_error


def read_ids(sequences: Sequence[Any] | Array, vocab_size: int, max_length: int) -> tuple[Array, list[int]]:
    """The sequences' ids end to end, and their lengths. Ids are checked, and never cut."""
    if isinstance(sequences, np.ndarray) and sequences.ndim == 2 and sequences.dtype.kind in "iu":
        ids, lengths = sequences.reshape(-1), [sequences.shape[1]] * len(sequences)
    else:
        ids, lengths = _concatenate(sequences)
    if 0 in lengths:
        raise blame(InputError, lengths.index(0), "has no token ids; leave out empty sequences")
    if (longest := max(lengths)) > max_length:
        reason = f"has {longest} token ids but the limit is {max_length}; shorten it, since only texts are cut"
        raise context_length_error(lengths.index(longest), reason)
    if not in_range(ids, vocab_size):
        sequence, reason = find_out_of_range(ids, lengths, vocab_size)
        raise blame(InputError, sequence, f"{reason}; use this model's tokenizer")
    return ids, lengths


class BoundaryIds(NamedTuple):
    """The ids that a tokenizer puts before a text and after it, and pads with."""

    opening: int
    closing: int
    padding: int


def refuse_padding(ids: Array, lengths: list[int], boundary: BoundaryIds) -> None:
    """Refuse a tokenizer's padded output. It comes without its mask, so the padding would change the result."""
    if len(lengths) == 1 and ids.item(-1) != boundary.padding:
        return
    ends = np.fromiter(accumulate(lengths), np.intp, len(lengths))
    for index in (ids[ends - 1] == boundary.padding).nonzero()[0].tolist():
        row = ids[ends[index] - lengths[index] : ends[index]]
        if row[0] == boundary.opening and row[row != boundary.padding][-1] == boundary.closing:
            reason = f"ends in padding (id {boundary.padding}), which would be attended to; tokenise without padding"
            raise blame(InputError, index, reason)


def in_range(ids: Array, count: int) -> bool:
    """Whether every id is from 0 to `count - 1`. Kernels cannot raise, so the host checks before a launch."""
    # argmax has a fifth of max's overhead, which is most of the time for one sequence.
    return bool(ids[ids.argmax()] < count and (ids.dtype.kind == "u" or ids[ids.argmin()] >= 0))


def find_out_of_range(ids: Array, lengths: list[int], count: int) -> tuple[int, str]:
    """The first sequence that has an id out of range, and the reason for its error."""
    place, starts = int(((ids < 0) | (ids >= count)).argmax()), [0, *accumulate(lengths)]
    sequence = bisect_right(starts, place) - 1
    position = place - starts[sequence]
    return sequence, f"has token id {ids[place]} at position {position}, outside the model's 0 to {count - 1}"


def _concatenate(sequences: Sequence[Any] | Array) -> tuple[Array, list[int]]:
    try:
        ids = array("I")
        for sequence in sequences:
            ids.fromlist(sequence)
        return np.frombuffer(ids, np.uint32), list(map(len, sequences))
    except (TypeError, OverflowError):
        rows = [_as_array(index, sequence) for index, sequence in enumerate(sequences)]
        joined = rows[0] if len(rows) == 1 else np.concatenate(rows, dtype=np.int64, casting="unsafe")
        return joined, list(map(len, rows))


def _as_array(index: int, sequence: Any) -> Array:
    try:
        row = np.asarray(sequence)
    except (ValueError, TypeError, RuntimeError):
        row = np.empty(())
    if row.ndim != 1 or (row.size and row.dtype.kind not in "iu") or isinstance(sequence, bytearray | memoryview):
        reason = f"is {sequence!r:.60}, which is not a sequence of integer token ids; pass all texts or all token ids"
        raise blame(InputTypeError, index, reason)
    return row

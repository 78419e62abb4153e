"""What `pack_step` writes is what `unpack_step` shows."""

import numpy as np
import pytest

from warpnet.backends import get_backend
from warpnet.core import paging
from warpnet.core.step import Entry, Sampling, pack_step, step_bucket, unpack_step


def round_trip(entries, padded):
    capacity, packed = pack_step(entries, padded=padded)
    ids, positions, histories = unpack_step(capacity, get_backend("cpu").upload(packed))
    parts = ids, positions, histories.sequences.table, histories.rows, histories.pages
    assert all(part._offset % 4 == 0 for part in parts)
    assert (histories.sequences.count, histories.decoding) == (capacity.sequences, capacity.decoding)
    return capacity, *(part.numpy() for part in parts)


@pytest.mark.parametrize("padded", [False, True])
def test_a_mixed_step(padded):
    sampling = Sampling(temperature=0.5, top_k=7, top_p=0.75, min_p=0.125, penalty=1.5, seed=(2**32 - 1) << 32 | 9)
    entries = [
        Entry([-1], 65, [4, 2], 3, sampling),
        Entry([5, 6, 7], 3, [9], -1),
        Entry([8, 9], 6, [1], 0, sampling, 100),
    ]
    capacity, ids, positions, table, rows, pages = round_trip(entries, padded)
    assert capacity == ((16, 4, 8, False) if padded else (6, 3, 4, False))
    assert np.trim_zeros(ids, "b").tolist() == [-1, 5, 6, 7, 8, 9]
    assert np.trim_zeros(positions, "b").tolist() == [64, 0, 1, 2, 104, 105]
    assert np.trim_zeros(table, "b").tolist() == [3, 3, 0, 0, 1, 4, 6]
    assert np.trim_zeros(pages, "b").tolist() == [4, 2, 9, 1]
    assert rows[:3, [paging.LENGTH, paging.FIRST_PAGE, paging.SLOT]].tolist() == [[65, 0, 3], [3, 2, -1], [6, 3, 0]]
    floats = rows.view(np.float32)[:2, [paging.TEMPERATURE, paging.TOP_P, paging.MIN_P, paging.PENALTY]]
    assert floats.tolist() == [[0.5, 0.75, 0.125, 1.5], [0, 1, 0, 1]]
    assert rows[0, [paging.TOP_K, paging.SEED_LOW, paging.SEED_HIGH]].tolist() == [7, 9, -1]
    assert not rows[3:].any()


def test_one_token_each_is_decoding():
    capacity, ids, positions, table, _, _ = round_trip([Entry([slot + 1], 9, [slot], slot) for slot in range(3)], True)
    assert capacity == (4, 4, 8, True)
    assert (ids.tolist(), positions.tolist()) == ([1, 2, 3, 0], [8, 8, 8, 0])
    assert table.tolist() == [3, 1, 0, 0, 1, 2, 3, 0]


def test_buckets():
    counts = sorted({step_bucket(count, count, 1).sequences for count in range(1, 100)})
    assert counts == [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112]
    assert [step_bucket(1, 1, pages).pages for pages in (1, 8, 9, 32, 33, 129)] == [8, 8, 32, 32, 128, 512]
    assert step_bucket(2048, 1, 32) == (2048, 1, 32, False)

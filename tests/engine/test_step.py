"""What `pack` writes is what `unpack` shows."""

from array import array

import numpy as np
import pytest

from warpnet.backends import get_backend
from warpnet.core.sampling import BIAS, DRAW, PARAMETERS, SKIP, Bias, Sampling, records
from warpnet.engine.step import Entry, StepShape, pack, shape_of, unpack


def tables(*groups):
    return [array("i", pages) for pages in groups]


def round_trip(entries, shape):
    inputs = unpack(shape, len(entries[0].pages), get_backend("cpu").upload(pack(entries, shape)))
    parts = inputs.positions, inputs.parameters, inputs.tables[0].lengths, *(table.pages for table in inputs.tables)
    assert all(part._offset % 4 == 0 for part in parts)
    assert inputs.tables[0].sequences.count == shape.sequences
    return inputs


def trimmed(tensor):
    return np.trim_zeros(tensor.numpy(), "b").tolist()


@pytest.mark.parametrize("padded", [False, True])
def test_a_mixed_step(padded):
    seed = (2**32 - 1) << 32 | 9
    sampling = Sampling(temperature=0.5, top_k=7, top_p=0.75, min_p=0.125, penalty=1.5, seed=seed)
    entries = [
        Entry(65, tables([4, 2], [-1, 5]), sampling),
        Entry(3, tables([9], [6]), ids=[5, 6, 7], targets=[]),
        Entry(6, tables([1], [7]), sampling, 100, ids=[8, 9], targets=[9, DRAW]),
    ]
    shape = shape_of(entries).bucket() if padded else shape_of(entries)
    assert shape[:3] == ((8, 512, 16) if padded else (3, 4, 6))
    inputs = round_trip(entries, shape)
    table = inputs.tables[0]
    assert trimmed(inputs.ids) == [-1, 5, 6, 7, 8, 9]
    assert trimmed(inputs.positions) == [64, 0, 1, 2, 104, 105]
    assert trimmed(table.sequences.table) == [3, 3, 0, 0, 1, 4, 6]
    assert [trimmed(own.pages) for own in inputs.tables] == [[4, 2, 9, 1], [-1, 5, 6, 7]]
    assert (trimmed(table.lengths), trimmed(table.first_pages), trimmed(table.decodes)) == ([65, 3, 6], [0, 2, 3], [1])
    assert trimmed(inputs.outputs.rows) == [0, 4, 5]
    assert inputs.outputs.targets.numpy().tolist() == [DRAW, 9, DRAW] + [SKIP] * (shape.sequences - 3)
    rows = records(inputs.parameters.numpy(), PARAMETERS)[["temperature", "top_p", "min_p", "penalty", "top_k", "seed"]]
    assert rows[:2].tolist() == [(0.5, 0.75, 0.125, 1.5, 7, seed), (0, 1, 0, 1, 0, 0)]
    assert not inputs.parameters.numpy()[3:].any()


def test_a_step_of_decodes_has_no_ids():
    entries = [Entry(9, tables([page])) for page in range(3)]
    shape = shape_of(entries).bucket()
    assert shape == StepShape(4, 32)
    inputs = round_trip(entries, shape)
    assert (inputs.ids, inputs.outputs, inputs.previous, inputs.biases) == (None,) * 4
    assert (inputs.positions.numpy().tolist(), inputs.tables[0].lengths.numpy().tolist()) == (
        [8, 8, 8, 0],
        [9, 9, 9, 0],
    )


def test_options_add_their_inputs():
    entries = [Entry(9, tables([0]), previous=1), Entry(9, tables([1]), Sampling(biases=(Bias(3, 0.5, 12),)))]
    shape = shape_of(entries)
    assert shape == StepShape(2, 2, rewinds=True, biases=1)
    inputs = round_trip(entries, shape)
    assert (inputs.previous.numpy().tolist(), inputs.biases.starts.numpy().tolist()) == ([1, -1], [0, 0, 1])
    assert records(inputs.biases.entries.numpy(), BIAS).tolist() == [(3, 0.5, 12)]


def test_buckets():
    counts = sorted({StepShape(count, count).bucket().sequences for count in range(1, 100)})
    assert counts == [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112]
    assert [StepShape(1, pages).bucket().pages for pages in (1, 8, 9, 64, 65)] == [8, 8, 64, 64, 512]
    assert StepShape(1, 32, 2048).bucket()[:3] == (1, 64, 2048)
    for shape in (StepShape(3, 70, 129), StepShape(300, 301), StepShape(9, 9, 0, 3, True, 600)):
        assert shape.bucket().holds(shape)
        assert not shape.holds(shape.bucket())

"""The layout in which a GPU holds other programs' weights keeps their values, in about as many bits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.foreign.gguf_files import FOLDER
from tests.ops.foreign_cases import KINDS, SOURCES, columns_step, foreign_matrix
from tests.ops.inputs import Inputs
from warpnet.checkpoint.gguf.blocks import BLOCK_TYPES
from warpnet.core.dtypes import FLOATS
from warpnet.formats.tiled import Tiled


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=8)
@given(st.integers(1, 40), st.integers(1, 7), st.sampled_from(FLOATS), st.integers(0, 99))
def test_decoding_gives_the_sources_weights(source, rows, steps, dtype, seed):
    columns = columns_step(source) * steps
    values, matrix = foreign_matrix(Inputs("cpu", dtype, seed), rows, columns, source)
    assert matrix.data.shape == matrix.format.data_shape(matrix.shape)
    assert_array_equal(matrix.format.decode(matrix.data.numpy(), columns, dtype)[:rows], values)


@pytest.mark.parametrize("name", sorted(KINDS.keys() & BLOCK_TYPES.keys()))
def test_a_gguf_matrix_takes_at_most_3_percent_more_than_in_its_file(name):
    form, size = BLOCK_TYPES[name].format, BLOCK_TYPES[name].size
    assert Tiled.of(form, 512).data_shape((16, 512))[1] <= 1.03 * 16 * 512 / form.block * size


def check_mixed(dtype):
    """A prompt takes the GEMM, and its last token alone the projection."""
    on_cpu, on_gpu = wn.load(FOLDER / "mixed.gguf", "cpu", "float32"), wn.load(FOLDER / "mixed.gguf", "cuda", dtype)
    for ids in list(range(40)), [7]:
        expected, found = on_cpu.forward(ids).numpy(), on_gpu.forward(ids).numpy()
        assert np.abs(found - expected).max() < (1e-4 if dtype == "float32" else 0.01) * np.abs(expected).max()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gguf_of_every_type_runs_as_on_the_cpu(dtype):
    check_mixed(dtype)

"""The copy that fills pinned memory. It needs the compiled kernels, but no GPU."""

import numpy as np
import pytest


@pytest.mark.parametrize("size", [0, 1, 15, 16, 47, (1 << 17) + 3, (3 << 20) + 21])
@pytest.mark.parametrize(("to", "start"), [(0, 0), (1, 0), (16, 3), (15, 9)])
def test_it_writes_exactly_its_bytes_at_any_alignment(size, to, start):
    kernels = pytest.importorskip("warpnet._kernels")
    source, out = np.random.default_rng(0).integers(1, 256, start + size, np.uint8), np.zeros(to + size + 32, np.uint8)
    kernels.copy_on_host(out.ctypes.data + to, source.ctypes.data + start, size)
    np.testing.assert_array_equal(out, np.pad(source[start:], (to, 32)))

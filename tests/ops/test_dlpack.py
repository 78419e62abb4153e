"""Memory shared with NumPy, CuPy and PyTorch, in both directions and in stream order."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.ops.inputs import VIEW_LAYOUTS, through_view
from warpnet.core.dtypes import NUMPY, PUBLIC

VALUES = np.arange(24).reshape(4, 6)


@pytest.mark.parametrize("dtype", PUBLIC)
@pytest.mark.parametrize("layout", VIEW_LAYOUTS)
@pytest.mark.parametrize(
    "values",
    [VALUES, VALUES.reshape(2, 3, 4), np.tile(VALUES[1], (3, 1)), VALUES[:0], np.array(5)],
    ids=lambda values: str(values.shape),
)
def test_views_keep_their_values(device, dtype, layout, values):
    array = values.astype(NUMPY[dtype])
    assert_array_equal(through_view(array, device, layout).numpy(), array, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_numpy_shares_memory_both_ways(dtype):
    array = VALUES.astype(dtype)
    back = np.from_dlpack(wn.from_dlpack(array).rows(1, 3))
    assert np.shares_memory(back, array)
    assert_array_equal(back, array[1:3], strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", PUBLIC)
def test_cupy_shares_memory_both_ways(dtype):
    cupy = pytest.importorskip("cupy")
    values = VALUES.astype(NUMPY[dtype])
    array = cupy.asarray(values)
    back = cupy.from_dlpack(wn.from_dlpack(array).rows(1, 3))
    assert back.data.ptr == array[1:3].data.ptr
    assert_array_equal(back.get(), values[1:3], strict=True)


@pytest.mark.parametrize("dtype", PUBLIC)
def test_torch_shares_memory_both_ways(device, dtype):
    torch = pytest.importorskip("torch")
    source = torch.tensor(VALUES, dtype=getattr(torch, dtype), device=device)
    x = wn.from_dlpack(source)
    assert (x.dtype, x.device) == (dtype, str(source.device))
    assert torch.from_dlpack(x.rows(1, 3)).data_ptr() == source[1:3].data_ptr()
    assert torch.equal(torch.from_dlpack(x + x), source + source)
    for view in (source.T, source[:, 1:], source[1].expand(3, 6), source.reshape(-1)[1:]):
        assert torch.equal(torch.from_dlpack(wn.from_dlpack(view) * 2), view * 2)


def test_torch_tensors_that_cannot_be_shared_are_refused(device):
    torch = pytest.importorskip("torch")
    with pytest.raises(wn.InputError, match="detach"):
        wn.from_dlpack(torch.ones(2, device=device, requires_grad=True))
    with pytest.raises(wn.InputTypeError, match="int64"):
        wn.from_dlpack(torch.arange(2, device=device))


def test_shared_memory_outlives_its_first_owner(device):
    library = np if device == "cpu" else pytest.importorskip("cupy")
    ones = np.ones(4096, np.float32)
    imported = wn.from_dlpack(library.asarray(2 * ones))
    exported = library.from_dlpack(wn.tensor(ones, device=device) * 3)
    gc.collect()
    _reusing = [(library.asarray(-ones), wn.tensor(-ones, device=device) * 1) for _ in range(8)]
    assert_array_equal(imported.numpy(), 2)
    assert_array_equal(wn.from_dlpack(exported).numpy(), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["shared", "copied"])
def test_cupy_still_writing_on_another_stream(step):
    cupy = pytest.importorskip("cupy")
    ones, target = (cupy.asarray(np.full(4096, value, np.float32)) for value in (1, 0))
    ballast = cupy.cuda.alloc(1 << 28)
    (wn.from_dlpack(target[::step]) * 2).numpy()  # loading the kernels would otherwise outlast the writer
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(400):
            ballast.memset_async(0, 1 << 28, stream)
        target.data.copy_from_device_async(ones.data, ones.nbytes, stream)
        x = wn.from_dlpack(target[::step])
    assert_array_equal((x * 2).numpy(), 2)


@pytest.mark.gpu
def test_torch_still_writing_on_another_stream():
    torch = pytest.importorskip("torch")
    target = torch.ones(4096, device="cuda").fill_(0)
    (wn.from_dlpack(target) * 2).numpy()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x = wn.from_dlpack(target.fill_(1))
    assert_array_equal((x * 2).numpy(), 2)


def _slowly(x):
    """`x + 40`, behind enough GPU work that it is unfinished when this returns."""
    identity = wn.tensor(np.eye(x.shape[1], dtype=np.float32), device="cuda")
    for _ in range(40):
        x = wn.ops.linear(x, identity) + 1
    return x


@pytest.mark.gpu
def test_a_consumer_on_another_stream_waits_for_the_result():
    torch = pytest.importorskip("torch")
    assert torch.ones(2, device="cuda").eq(1).all()
    result = _slowly(wn.tensor(np.zeros((2048, 2048), np.float32), device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(result).eq(40).all()


@pytest.mark.gpu
def test_a_dropped_source_is_not_reused_before_the_kernels_read_it():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = wn.from_dlpack(torch.full((2048, 2048), 2.0, device="cuda"))
        result = _slowly(wn.tensor(np.zeros((2048, 2048), np.float32), device="cuda")) + x
        del x
        _reusing = torch.full((2048, 2048), -1.0, device="cuda")
    assert_array_equal(result.numpy(), 42)

"""Views, streams and arenas behave, and launches use the terms that the kernels do."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import warpnet as wn
from warpnet.backends.cuda import launch
from warpnet.backends.cuda.interface.common import Activation, Dtype
from warpnet.backends.cuda.interface.elementwise import CopyParams
from warpnet.backends.cuda.interface.rows import Pooling
from warpnet.backends.cuda.launch import Launch
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.backends.planning.arena import ALIGNMENT, plan_arena
from warpnet.core import dtypes, operands
from warpnet.core.kernels import use_kernels
from warpnet.core.tensor import Symbol, Tensor


@pytest.mark.parametrize(
    "look",
    [lambda x: x, lambda x: x.T, lambda x: x[::-1, 1:, ::2], lambda x: np.broadcast_to(x[1, :, :1], (5, 3, 7))],
    ids=["whole", "transposed", "sliced", "broadcast"],
)
def test_a_borrowed_view_is_shared_or_gathered(backend, look):
    base = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    view, owner = look(base), backend.upload(base)
    memory = Buffer(launch.address(owner) + view.ctypes.data - base.ctypes.data, owner)
    backend.gpu.borrow = lambda _: (memory, view.shape, tuple(step // 4 for step in view.strides), view.dtype)
    tensor = backend.from_dlpack(view)
    assert (tensor._memory is memory) == view.flags.c_contiguous
    assert_array_equal(tensor.numpy(), view, strict=True)


def test_a_tensor_made_on_one_stream_is_ready_on_another(backend):
    x = wn.tensor([1.0, 2.0], device="cuda") + 1
    backend.gpu.current = backend.gpu.new_stream()
    x = x * 2
    backend.gpu.current = backend.gpu.new_stream()
    assert_array_equal(x.numpy(), [4, 6])


def test_use_kernels_lasts_for_its_block(backend):
    with use_kernels("portable"):
        assert backend.target[:3] == (132, False, False)
    with use_kernels(dependent_launch=False):
        assert backend.target[:3] == (132, True, False)
    assert backend.target[:3] == (132, True, True)
    with pytest.raises(wn.InputError, match="'auto' or 'portable'"), use_kernels("fast"):
        pass


@pytest.mark.parametrize(
    ("enum", "offered"), [(Dtype, dtypes.ALL), (Activation, operands.ACTIVATIONS), (Pooling, operands.POOLING_MODES)]
)
def test_the_kernels_know_every_name_that_an_op_takes(enum, offered):
    assert set(offered) <= set(enum.__members__)


def test_a_launch_lacks_no_field_and_has_no_stranger():
    with pytest.raises(TypeError, match="out"):
        CopyParams(count=1)
    with pytest.raises(TypeError, match="rows"):
        CopyParams(out=0, rows=1)
    with pytest.raises(wn.UnsupportedError, match="too large"):
        Launch("copy", CopyParams(out=0, count=1 << 70)).bind()


def test_the_extension_refuses_params_of_another_kernel():
    kernels = pytest.importorskip("warpnet._kernels")
    kernels.check([Launch("copy", CopyParams(out=0)).bind()])
    with pytest.raises(RuntimeError, match=r"no kernel map\.int32 that takes CopyParams"):
        kernels.check([Launch("map.int32", CopyParams(out=0)).bind()])


@settings(max_examples=100)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 256, 257, 1000, 4096]), min_size=10, max_size=10),
    touched=st.lists(st.sets(st.integers(0, 9), min_size=1, max_size=3), max_size=12),
    inputs=st.integers(0, 3),
    outputs=st.sets(st.integers(0, 9), max_size=2),
)
def test_the_arena_never_overlaps_live_symbols(sizes, touched, inputs, outputs):
    symbols = [Symbol(size, []) for size in sizes]
    tensors = [Tensor((symbol.nbytes,), "uint8", None, symbol) for symbol in symbols]
    launches = [[tensors[i] for i in step] for step in touched]
    arena = plan_arena(launches, symbols[:inputs], [symbols[i] for i in outputs])
    steps = [set(range(inputs)), *touched, outputs | set(range(inputs))]
    for now in range(len(steps)):
        live = set().union(*steps[: now + 1]) & set().union(*steps[now:])
        end = 0
        for offset, size in sorted((arena.offsets[symbols[i]], sizes[i]) for i in live if sizes[i]):
            assert end <= offset and offset % ALIGNMENT == 0
            end = offset + size
        assert end <= arena.nbytes
    for index, symbol in enumerate(symbols[:inputs]):  # the runner uploads them in one copy
        assert not symbol.nbytes or arena.offsets[symbol] == sum(size + -size % ALIGNMENT for size in sizes[:index])


def test_a_chain_of_any_length_needs_room_for_two():
    tensors = [Tensor((1024,), "uint8", None, Symbol(1024, [])) for _ in range(20)]
    launches = list(pairwise(tensors))
    assert plan_arena(launches, [], [tensors[-1]._memory]).nbytes == 2048

"""Random operands, and the many ways in which the same values can lie in memory."""

import numpy as np
import pytest

import warpnet as wn
from warpnet.backends.numpy.dlpack import export
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Sequences

# Each view is a pair: the array that stores some values, and the view of it that equals them.
VIEWS = {
    "whole": (lambda x: x, lambda base, shape: base),
    "strided": (lambda x: np.repeat(x, 2, axis=-1), lambda base, shape: base[..., ::2]),
    "columns": (lambda x: np.concatenate([x, x], -1), lambda base, shape: base[..., shape[-1] :]),
    "reversed": (lambda x: x[::-1], lambda base, shape: base[::-1]),
    "transposed": (lambda x: x.T, lambda base, shape: base.T),
    "misaligned": (lambda x: np.insert(x.ravel(), 0, 0), lambda base, shape: base[1:].reshape(shape)),
}
# "offset" puts each operand amid NaNs, at an alignment of its own, so a read out of bounds spoils the result.
KERNEL_LAYOUTS = ("plain", "offset")
VIEW_LAYOUTS = tuple(f"{route}-{view}" for route in ("tensor", "dlpack") for view in (*VIEWS, "broadcast"))


class _Bfloat16Producer:
    """Exports a NumPy view of bfloat16, which NumPy itself refuses to do."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return export(self.array, options)


def through_view(array, device, layout):
    """A tensor of `array`, made from a view. A "broadcast" one keeps its stride of 0 only if the rows are equal."""
    route, name = layout.split("-")
    library = pytest.importorskip("cupy") if route == "dlpack" and device != "cpu" else np
    if name == "broadcast" and array.ndim and array.size and (array == array[:1]).all():
        view = library.broadcast_to(library.asarray(array[:1].copy()), array.shape)
    else:
        store, look = VIEWS[name if name in VIEWS and array.ndim else "whole"]
        view = look(library.asarray(np.array(store(array), order="C")), array.shape)
    if route == "tensor":
        return wn.tensor(view, device=device)
    return wn.from_dlpack(_Bfloat16Producer(view) if library is np and array.dtype == NUMPY["bfloat16"] else view)


class Inputs:
    """Makes one check's operands: float64 values that the dtype holds exactly, and tensors of them."""

    def __init__(self, device, dtype, seed=0, layout="plain"):
        self.device, self.dtype, self.layout = device, dtype, layout
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, deviation=1.0, mean=0.0, dtype=None):
        values = self.random.normal(mean, deviation, shape)
        if self.layout.endswith("broadcast") and shape:
            values[1:] = values[:1]
        return values.astype(NUMPY[dtype or self.dtype]).astype(np.float64)

    def tensor(self, values, dtype=None):
        if values is None:
            return None
        array = np.asarray(values).astype(NUMPY[dtype or self.dtype])
        if self.layout == "plain":
            return wn.tensor(array, device=self.device)
        if self.layout != "offset":
            return through_view(array, self.device, self.layout)
        start = 128 + int(self.random.choice([0, 0, 0, 1, 2, 4]))
        flat = np.full(start + array.size + 128, 0 if array.dtype == np.int32 else np.nan, array.dtype)
        flat[start : start + array.size] = array.ravel()
        return wn.tensor(flat, device=self.device).rows(start, start + array.size).reshape(array.shape)

    def packed(self, lengths, spare=0, skip=0):
        """`Sequences` of these lengths with room for `spare` more, and each one's rows."""
        starts = np.cumsum([0, *lengths]).tolist()
        table = wn.tensor([len(lengths), max(lengths), skip, *starts, *[0] * spare], "int32", self.device)
        return Sequences(len(lengths) + spare, table), list(map(slice, starts, starts[1:]))


def with_nan_rows(values, count):
    """`values` followed by padding rows, which must not reach any result."""
    return np.concatenate([values, np.full((count, *values.shape[1:]), np.nan)])

"""The tensor: a contiguous run of one device's memory, with a shape and a dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.errors import InputError, InputTypeError

Shape = tuple[int, ...]


class Symbol:
    """Stands in for memory while a function is recorded. `tape` collects the ops that read it."""

    __slots__ = ("nbytes", "tape")

    def __init__(self, nbytes: int, tape: list[Any]) -> None:
        self.nbytes = nbytes
        self.tape = tape


class Tensor:
    """An n-dimensional array on the CPU or a GPU. Make one with `warpnet.tensor` or `warpnet.from_dlpack`.

    Tensors are contiguous, and no op writes to its input.
    """

    __slots__ = ("__weakref__", "_backend", "_memory", "_offset", "dtype", "shape")
    __array_ufunc__ = None  # `ndarray + tensor` must reach our check rather than NumPy's broadcasting

    def __init__(self, shape: Shape, dtype: str, backend: Backend, memory: Any, offset: int = 0) -> None:
        self.shape = shape
        self.dtype = dtype
        self._backend = backend
        self._memory = memory  # the backend's own kind, or a Symbol
        self._offset = offset  # in elements

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._backend.name

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return dtypes.nbytes(self.shape, self.dtype)

    def numpy(self) -> Array:
        """A copy on the host; bfloat16 arrives as `ml_dtypes.bfloat16`."""
        self._require_values("read")
        return self._backend.download(self)

    def to(self, device: str | None = None, dtype: object = None) -> Tensor:
        """This tensor on `device` and in `dtype`; itself if it already is."""
        from warpnet.backends import get_backend
        from warpnet.core.ops import Map

        backend = self._backend if device is None else get_backend(device)
        name = self.dtype if dtype is None else dtypes.resolve(dtype)
        if backend is not self._backend:
            return backend.upload(dtypes.convert(self.numpy(), name))
        return self if name == self.dtype else Map(self, dtype=name).run()

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same memory under another shape; one size may be -1."""
        given: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        try:
            sizes = [operator.index(size) for size in given]
        except TypeError:
            raise InputTypeError(f"reshape: sizes must be integers, got {given!r}") from None
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known > 0:
            sizes[sizes.index(-1)] = self.size // known
        if min(sizes, default=0) < 0 or math.prod(sizes) != self.size:
            raise InputError(f"reshape: shape {self.shape} has {self.size} elements and cannot become {tuple(given)}")
        return Tensor(tuple(sizes), self.dtype, self._backend, self._memory, self._offset)

    def rows(self, start: int, stop: int) -> Tensor:
        """The view `[start:stop]` of the first axis."""
        if not self.shape or not 0 <= start <= stop <= self.shape[0]:
            raise InputError(f"rows: {start} to {stop} is not a range in the first axis of shape {self.shape}")
        offset = self._offset + start * math.prod(self.shape[1:])
        return Tensor((stop - start, *self.shape[1:]), self.dtype, self._backend, self._memory, offset)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise InputError(f"a tensor of shape {self.shape} is neither true nor false; only one of one element is")
        return bool(self.numpy().item())

    def __matmul__(self, other: Tensor) -> Tensor:
        from warpnet.core.ops import Matmul

        return Matmul(self, other).run()

    def __add__(self, other: Tensor | float) -> Tensor:
        from warpnet.core.ops import Map

        return Map(self, "add", other).run()

    def __mul__(self, other: Tensor | float) -> Tensor:
        from warpnet.core.ops import Map

        return Map(self, "multiply", other).run()

    __radd__ = __add__
    __rmul__ = __mul__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InputError("converting a tensor to NumPy makes a copy; numpy.from_dlpack shares CPU memory")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __dlpack__(self, **options: Any) -> Any:
        self._require_values("share")
        return self._backend.to_dlpack(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._backend.dlpack_device()

    def __reduce__(self) -> tuple[Any, ...]:
        from warpnet.convert import tensor

        return tensor, (self.numpy(), self.dtype, self.device)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def _require_values(self, verb: str) -> None:
        if isinstance(self._memory, Symbol):
            raise InputError(
                f"cannot {verb} a tensor that warpnet.graph is recording, since it has no values; "
                "return it from the function instead"
            )


def stand_in(shape: Shape, dtype: str, backend: Backend, tape: list[Any] | None = None) -> Tensor:
    """A tensor without values. Ops can run on it only while its `tape` is being recorded."""
    return Tensor(shape, dtype, backend, Symbol(dtypes.nbytes(shape, dtype), [] if tape is None else tape))

"""The tensor: a contiguous run of one device's memory, with a shape and a dtype."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.errors import InputError, InputTypeError

Shape = tuple[int, ...]
Axes = int | Sequence[int] | None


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

    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        """The same memory with the axes from `start` to `end` as one."""
        from warpnet.core.axes import axis_of

        first, last = (axis_of("flatten", axis, self.shape or (1,)) for axis in (start, end))
        if first > last:
            raise InputError(f"flatten: start {start} comes after end {end} in shape {self.shape}")
        return self.reshape(*self.shape[:first], math.prod(self.shape[first : last + 1]), *self.shape[last + 1 :])

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        """The tensor with its axes in this order."""
        from warpnet.core.axes import permute

        order: Any = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        return permute(self, order)

    def transpose(self, a: int, b: int) -> Tensor:
        """The tensor with these two axes swapped."""
        from warpnet.core.axes import axis_of

        a, b = (axis_of("transpose", axis, self.shape) for axis in (a, b))
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    def split(self, size: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
        """Pieces of `size` along `axis`, of which the last may be smaller; or a piece of each size in a list."""
        from warpnet.core.axes import split

        return split(self, size, axis)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along one axis, several, or all."""
        return self._reduced("sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along one axis, several, or all."""
        return self._reduced("mean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest values along one axis, several, or all. A NaN beats every number."""
        return self._reduced("max", axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The int32 index of the first largest value along an axis, or among all the elements."""
        return self._reduced("argmax", axis, keepdims)

    def item(self) -> float:
        """The one element, as a Python number."""
        if self.size != 1:
            raise InputError(f"a tensor of shape {self.shape} is not one number; only a tensor of one element is")
        number: float = self._host_values().item()
        return number

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._host_values().tolist()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise InputError(f"a tensor of shape {self.shape} is neither true nor false; only one of one element is")
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype != "int32" or self.shape:
            raise InputTypeError(f"only an int32 tensor without axes is an index, not {self.dtype} {self.shape}")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise InputTypeError("a tensor without axes has no length; .item() gives its number")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: object) -> bool:
        raise InputTypeError("tensors compare by identity, so 'in' would always be false; search .numpy() instead")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, numbers.Number):
            raise InputTypeError("tensors compare by identity, so none equals a number; compare .item() or .numpy()")
        return self is other or NotImplemented

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Tensor:
        from warpnet.core.axes import index

        return index(self, key)

    def __matmul__(self, other: Tensor) -> Tensor:
        from warpnet.core.ops import Matmul

        return Matmul(self, other).run()

    def __add__(self, other: Tensor | float) -> Tensor:
        return self._combined("add", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._combined("subtract", other)

    def __rsub__(self, other: float) -> Tensor:
        return self._combined("subtract", other, reflected=True)

    def __neg__(self) -> Tensor:
        return self * -1

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self._combined("multiply", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self._combined("divide", other)

    def __rtruediv__(self, other: float) -> Tensor:
        return self._combined("divide", other, reflected=True)

    def __pow__(self, other: Tensor | float) -> Tensor:
        return self * self if isinstance(other, numbers.Real) and other == 2 else self._combined("power", other)

    def __rpow__(self, other: float) -> Tensor:
        return self._combined("power", other, reflected=True)

    __radd__ = __add__
    __rmul__ = __mul__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InputError("converting a tensor to NumPy makes a copy; numpy.from_dlpack shares CPU memory")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in (np.shape, np.ndim, np.size):  # np.mean, for one, would call our method, and give a tensor
            args = [np.asarray(each) if each is self else each for each in args]
        return function.__wrapped__(*args, **kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        self._require_values("share")
        return self._backend.to_dlpack(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._backend.dlpack_device()

    def __reduce__(self) -> tuple[Any, ...]:
        from warpnet.convert import tensor

        return tensor, (self.numpy(), self.dtype, self.device)

    def __repr__(self) -> str:
        facts = f"shape={self.shape}, dtype={self.dtype!r}, device={self.device!r}"
        if isinstance(self._memory, Symbol):
            return f"Tensor({facts})"
        return f"Tensor({np.array2string(self._host_values(), precision=4, separator=', ', prefix='Tensor(')}, {facts})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def _combined(self, how: str, other: Tensor | float, reflected: bool = False) -> Tensor:
        from warpnet.core.ops import Map

        return Map(self, how, other, reflected=reflected).run()

    def _reduced(self, mode: str, axis: Axes, keepdims: bool) -> Tensor:
        from warpnet.core.axes import reduce

        return reduce(self, mode, axis, keepdims)

    def _host_values(self) -> Array:
        """In a dtype that NumPy knows."""
        return self.numpy().astype(np.float32) if self.dtype == "bfloat16" else self.numpy()

    def _require_values(self, verb: str) -> None:
        if isinstance(self._memory, Symbol):
            raise InputError(
                f"cannot {verb} a tensor that warpnet.graph is recording, since it has no values; "
                "return it from the function instead"
            )


def stand_in(shape: Shape, dtype: str, backend: Backend, tape: list[Any] | None = None) -> Tensor:
    """A tensor without values. Ops can run on it only while its `tape` is being recorded."""
    return Tensor(shape, dtype, backend, Symbol(dtypes.nbytes(shape, dtype), [] if tape is None else tape))

"""A kernel launch as data: a kernel's name and its params, with tensors for pointers."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpnet.backends.cuda.interface.structs import Struct, layout_of
from warpnet.core import dtypes
from warpnet.core.background import give_way
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in
from warpnet.errors import UnsupportedError


class Bound(NamedTuple):
    """A launch as the extension takes it, with addresses in its params."""

    kernel: str
    params_name: str
    params: bytes
    serial: bool


@dataclass(slots=True)
class Launch:
    """A kernel by its name in the extension, and its params.

    Under dependent launch a kernel starts while the one before still runs, and waits for it only once it needs to.
    `plan_overlap` uses the next three fields to make that safe.
    """

    kernel: str
    params: Struct
    reads_early: Sequence[Tensor] = ()
    """What the kernel always reads before it waits, such as a table of lengths."""
    prefetches: Sequence[Tensor] = ()
    """What it reads before it waits if its params allow that, such as a weight."""
    serial: bool = False
    """Whether it must not start until the one before has ended."""
    stores_by_tma: bool = False
    """TMA cannot store to the host's memory."""

    def tensors(self) -> list[Tensor]:
        """Everything that the kernel reads or writes."""
        give_way()
        layout = layout_of(type(self.params))
        values = layout.values(self.params)
        return [value for index in layout.pointers if isinstance(value := values[index], Tensor)]

    def outputs(self) -> list[Tensor]:
        """Everything that the kernel writes."""
        layout = layout_of(type(self.params))
        values = layout.values(self.params)
        return [value for index in layout.outputs if isinstance(value := values[index], Tensor)]

    def bind(self, placed: Mapping[Symbol, int] = {}) -> Bound:
        """The launch with addresses for tensors. `placed` says where each symbol starts."""
        layout = layout_of(type(self.params))
        values = layout.values(self.params)
        for index in layout.pointers:
            pointer = values[index]
            values[index] = address(pointer, placed) if isinstance(pointer, Tensor) else pointer or 0
        try:
            return Bound(self.kernel, type(self.params).__name__, layout.format.pack(*values), self.serial)
        except struct.error:
            raise UnsupportedError(
                f"a size is too large for the GPU's kernel {self.kernel}; use smaller inputs"
            ) from None


def address(tensor: Tensor, placed: Mapping[Symbol, int] = {}) -> int:
    """Where `tensor` starts; `placed` says where each symbol does."""
    memory = tensor._memory
    base: int = placed[memory] if isinstance(memory, Symbol) else memory.address
    return base + tensor._offset * dtypes.NUMPY[tensor.dtype].itemsize


def is_aligned(tensor: Tensor) -> bool:
    """Whether `tensor` starts on 16 bytes, as every symbol will."""
    return address(tensor, {tensor._memory: 0}) % 16 == 0


def is_constant(tensor: Tensor) -> bool:
    """Whether `tensor` exists already, unlike a program's inputs and results."""
    return not isinstance(tensor._memory, Symbol)


def present(*tensors: Tensor | None) -> list[Tensor]:
    """Those that are not None."""
    return [tensor for tensor in tensors if tensor is not None]


def shifted(tensor: Tensor, elements: int) -> Tensor:
    """A pointer this many elements into `tensor`."""
    return Tensor((), tensor.dtype, tensor._backend, tensor._memory, tensor._offset + elements)


def scratch(like: Tensor, shape: Shape, dtype: str | None = None) -> Tensor:
    """A new symbol on the device of `like`, and by default in its dtype."""
    return stand_in(shape, dtype or like.dtype, like._backend)

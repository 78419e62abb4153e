"""A kernel launch as data. Its params are the fields of a struct in csrc/api.h, with tensors for pointers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warpnet.core import dtypes
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in

# The enums of csrc/api.h, in its order.
DTYPES = ("float32", "float16", "bfloat16", "int32", "uint8")
ACTIVATIONS = (None, "gelu", "gelu_tanh", "silu", "relu", "tanh")
COMBINES = (None, "add", "multiply")
NORMS = (None, "layer", "rms", "l2")
POOLINGS = ("first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean")

Bound = tuple[str, dict[str, Any]]


class Buffer:
    """Device memory, which lives as long as `owner`."""

    def __init__(self, address: int, owner: object) -> None:
        self.address = address
        self.owner = owner
        self.last_stream: Any = None

    def use_on(self, stream: Any) -> None:
        """Order the work queued on `stream` from now on after this memory's last use."""
        last, self.last_stream = self.last_stream, stream
        if last is not None and last.ptr != stream.ptr:
            stream.wait_event(last.record())


def address(tensor: Tensor, placed: Mapping[Symbol, int] = {}) -> int:
    """Where `tensor` starts; `placed` says where each symbol does."""
    memory = tensor._memory
    base: int = placed[memory] if isinstance(memory, Symbol) else memory.address
    return base + tensor._offset * dtypes.NUMPY[tensor.dtype].itemsize


def is_aligned(tensor: Tensor) -> bool:
    """Whether `tensor` starts on 16 bytes, as every symbol will."""
    return address(tensor, {tensor._memory: 0}) % 16 == 0


def is_constant(tensor: Tensor) -> bool:
    """Whether no kernel of the same graph writes `tensor`."""
    return not isinstance(tensor._memory, Symbol)


def shifted(tensor: Tensor, elements: int) -> Tensor:
    """A pointer this many elements into `tensor`."""
    return Tensor((), tensor.dtype, tensor._backend, tensor._memory, tensor._offset + elements)


def scratch(like: Tensor, shape: Shape, dtype: str | None = None) -> Tensor:
    """A new symbol on the device of `like`, and by default in its dtype."""
    return stand_in(shape, dtype or like.dtype, like._backend)


class Launch(NamedTuple):
    """A kernel by its name in the extension, and its params."""

    kernel: str
    params: dict[str, Any]

    def tensors(self) -> Iterator[Tensor]:
        """Everything that the kernel reads or writes."""
        for value in self.params.values():
            yield from (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Tensor))

    def bind(self, placed: Mapping[Symbol, int]) -> Bound:
        """The launch as the extension takes it: tensors become addresses, and absent operands are left out."""

        def resolve(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(resolve, value))
            return address(value, placed) if isinstance(value, Tensor) else value

        return self.kernel, {name: resolve(value) for name, value in self.params.items() if value is not None}

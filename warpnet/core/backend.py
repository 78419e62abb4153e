"""What a device must provide. `warpnet.backends` holds the two implementations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from warpnet.core.dtypes import Array
    from warpnet.core.ops import Op
    from warpnet.core.program import Program
    from warpnet.core.tensor import Shape, Tensor

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED = 1, 2, 3  # DLDeviceType


class Pending(Protocol):
    """Work that a `Runner` has started."""

    def result(self) -> Array:
        """Wait for the output, which belongs to the caller."""


class Runner(Protocol):
    """Runs one function of constant weights from host arrays to a host array, for any number of threads."""

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> Pending:
        """Start `function(settings, *tensors)` and keep the first `rows` rows of its output.

        `arrays` must be contiguous, and may be reused as soon as this returns. A GPU records the function once for
        each distinct `settings` and set of shapes. It overlaps two submissions, so submit the next batch before
        taking the result of the last. Dropping a `Pending` unread is harmless.
        """


class Reservation(Protocol):
    """A tensor of arbitrary bits that has all its addresses, but memory only where it has been committed."""

    tensor: Tensor

    def commit(self, nbytes: int) -> None:
        """Give memory to at least the first `nbytes`, keeping addresses and contents, even while steps are in flight.

        After an `OutOfMemoryError` the reservation is still usable.
        """


class Backend(Protocol):
    """One device: its memory, and its implementation of the ops."""

    name: str
    replays_graphs: bool
    """Whether a `Runner` pays for each new shape, so that callers should pad to a few."""

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        """A tensor of contiguous `array`, which the CPU shares rather than copies.

        `lasting` marks weights: their memory goes back to the driver, not to a pool, when they are dropped.
        """

    def download(self, tensor: Tensor) -> Array:
        """A copy of `tensor` on the host."""

    def execute(self, op: Op) -> list[Tensor]:
        """Run one op now."""

    def replayer(self, program: Program) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """A function from `program`'s inputs to fresh copies of its outputs."""

    def runner(self, function: Callable[..., Tensor], *, ordered: bool = False) -> Runner:
        """A `Runner` of `function`.

        If `ordered`, submissions run one after another, so each sees what the last wrote to a cache. Two may still be
        in flight: submit one step, then take the result of the one before.
        """

    def reserve(self, shape: Shape, dtype: str) -> Reservation:
        """Addresses for a tensor no larger than the device's memory, of which it takes none yet."""

    def free_bytes(self) -> int:
        """The memory that could still be allocated."""

    def dlpack_device(self) -> tuple[int, int]:
        """DLPack's device type and index."""

    def to_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        """A DLPack capsule that shares `tensor`'s memory; `options` are those of `__dlpack__`."""

    def from_dlpack(self, source: Any) -> Tensor:
        """A tensor that shares `source`'s memory, or copies it if it is not contiguous."""

"""What a device must provide. `warpnet.backends` holds the implementations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from warpnet.core.dtypes import Array
    from warpnet.core.ops import Op
    from warpnet.core.program import Program
    from warpnet.core.tensor import Shape, Tensor

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED = 1, 2, 3  # DLDeviceType


@dataclass(frozen=True)
class Traits:
    """How callers should use a device. Code outside `warpnet.backends` asks these, never for the device's name."""

    pads_to_buckets: bool
    """Whether each new shape has to be compiled, so that callers should pad to a few."""
    runs_ahead: bool
    """Whether work goes on after the call that started it, so that callers should start more before they wait."""
    shares_host_memory: bool
    """Whether `upload` keeps the array that it is given."""
    prefers_16_bits: bool
    """Whether a model is loaded in float16 or bfloat16 by default."""
    batch_tokens: int
    """The most tokens in an encoder's batch of several inputs."""
    step_tokens: int
    """The most tokens in a decoder's step."""
    shared_step_tokens: int
    """The most tokens of prompts in a step that other callers wait for."""
    step_sequences: int
    """The most sequences in a decoder's step."""
    ridge_rows: int
    """With 16-bit weights, a step of about this many rows takes twice as long as a step of one."""
    cache_growth_bytes: int
    """The least that a cache grows by."""
    headroom_bytes: int
    """The memory that a cache leaves free for everything else, or a sixteenth of the free memory if that is less."""
    reserves_lazily: bool = True
    """Whether a reservation takes memory only as it is committed, rather than all of it at once."""
    widens_weights: bool = False
    """Whether a float32 model runs as fast on matrices that stay in their checkpoint's 16 bits."""
    computes_angles: bool = False
    """Whether a rotation runs as fast on `Angles` as on a stored table."""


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


class PendingStep(Protocol):
    """A step that has been started."""

    late_input: Array | None
    """The program's second input, if it has one. Fill it in place while the first ops run, then call `resume`."""

    def resume(self) -> None:
        """Start the ops that wait for the late input."""

    def results(self) -> list[Array]:
        """Wait for the outputs. They stay valid until the second step after this one is started."""


class CompiledStep(Protocol):
    """A program that is ready to run."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that its temporaries take."""

    def start(self, array: Array) -> PendingStep:
        """Run it on its first input, once the steps started before it have ended. Two may be in flight."""


class StepRunner(Protocol):
    """Runs programs that share one scratch memory and may change state, in order. One thread starts them all."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that it holds for temporaries at present."""

    def compile(self, program: Program) -> CompiledStep:
        """Any thread may call this, even while steps run."""

    def release(self) -> None:
        """Give the scratch memory back until the next step."""


class Reservation(Protocol):
    """A tensor of arbitrary bits that has all its addresses, but memory only where it has been committed."""

    tensor: Tensor

    def commit(self, nbytes: int) -> None:
        """Give memory to at least the first `nbytes`, keeping addresses and contents, even while steps are in flight.

        After an `OutOfMemoryError` the reservation is still usable.
        """

    def release(self) -> None:
        """Wait for the device, and give all the memory back. The addresses stay."""


class Backend(Protocol):
    """One device: its memory, and its implementation of the ops."""

    name: str
    traits: Traits

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        """A tensor of contiguous `array`, which the CPU shares rather than copies.

        `lasting` marks weights: their memory goes back to the driver, not to a pool, when they are dropped.
        """

    def upload_parts(self, shape: Shape, dtype: str, parts: Iterable[Array]) -> Tensor:
        """A lasting tensor of the rows of contiguous `parts`, one after another."""

    def download(self, tensor: Tensor) -> Array:
        """A copy of `tensor` on the host."""

    def execute(self, op: Op) -> list[Tensor]:
        """Run one op now."""

    def replayer(self, program: Program) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """A function from `program`'s inputs to fresh copies of its outputs."""

    def runner(self, function: Callable[..., Tensor]) -> Runner:
        """A `Runner` of `function`."""

    def step_runner(self) -> StepRunner:
        """A new `StepRunner`."""

    def reserve(self, shape: Shape, dtype: str) -> Reservation:
        """Addresses for a tensor of up to `reservable_bytes`, which as a rule takes no memory yet."""

    def reservable_bytes(self) -> int:
        """The most that a reservation should span."""

    def committable_bytes(self) -> int:
        """The memory that reservations, which have their addresses already, could still be given."""

    def free_bytes(self) -> int:
        """The memory that could still be allocated."""

    def dlpack_device(self) -> tuple[int, int]:
        """DLPack's device type and index."""

    def to_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        """A DLPack capsule that shares `tensor`'s memory; `options` are those of `__dlpack__`."""

    def from_dlpack(self, source: Any) -> Tensor:
        """A tensor that shares `source`'s memory, or copies it if it is not contiguous."""


@runtime_checkable
class Ranks(Backend, Protocol):
    """Several ranks as one backend, for tensor parallelism. Shapes and sizes of memory are those of one rank."""

    count: int
    sharing: int
    """The most ranks on one device."""
    first: Backend

    def scatter(self, arrays: Sequence[Array], *, summed: bool = False) -> Tensor:
        """A weight whose values on each rank are its own of these arrays.

        An op that ends in a product with a `summed` matrix gives the sum over the ranks, with its residual added once.
        """

    def host(self) -> Backend:
        """Where weights wait to be split: the host's memory, in the formats that the ranks read."""


def is_cpu(device: str) -> bool:
    """Whether a backend of this name is the CPU, or `Ranks` on the CPU."""
    return device.startswith("cpu")

"""Lowers programs with other plans than the backend would choose, and makes graphs of the launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tuning.synthetic_network import RandomSource
from warpnet.backends.cuda.compiler import arena_of
from warpnet.backends.cuda.launch import Launch, address
from warpnet.backends.cuda.ops import attention, decode_attention, rows
from warpnet.backends.cuda.ops.linear import banded, fp8_plans, gemm, project, tiled_gemm
from warpnet.backends.cuda.target import Target
from warpnet.core.dtypes import Array
from warpnet.core.program import Program
from warpnet.core.tensor import Tensor

_CHOOSERS = (
    (gemm, "choose_gemm"),
    (project, "choose_project"),
    (banded, "choose_quantized"),
    (tiled_gemm, "choose_tiled"),
    (fp8_plans, "choose_gemm"),
    (fp8_plans, "choose_project"),
    (attention, "choose_attention"),
    (decode_attention, "choose_decode"),
    (rows, "choose_rows"),
)


@contextmanager
def choosing(choose: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Give each problem the plan `choose(problem, usual_plan)`. mock.patch would cost more than a launch does."""

    def chooser(usual: Callable[[Any, Target], Any], problem: Any, target: Target) -> Any:
        return choose(problem, usual(problem, target))

    before = [(module, name, getattr(module, name)) for module, name in _CHOOSERS]
    for module, name, usual in before:
        setattr(module, name, partial(chooser, usual))
    try:
        yield
    finally:
        for module, name, usual in before:
            setattr(module, name, usual)


class Variants:
    """Graphs of one program, which share an arena. Its input is `packed`, or else the noise that fills the arena."""

    def __init__(self, source: RandomSource, program: Program, packed: Array | None = None) -> None:
        self.program, self.backend = program, source.backend
        self._source, self._packed = source, packed
        self._arenas: list[Tensor] = []  # earlier graphs still use the smaller ones

    def graph(self, launches: Sequence[Launch], *, dependent: bool = True) -> Callable[[], None]:
        """A function that queues these launches of the program on the current stream."""
        gpu, arena = self.backend.gpu, arena_of(self.program, launches)
        with gpu.active():
            stream = gpu.current_stream()
            if not self._arenas or self._arenas[-1].nbytes < arena.nbytes:
                self._grow(arena.nbytes + arena.nbytes // 4)
            placed = arena.at(address(self._arenas[-1]))
            bound = [launch.bind(placed) for launch in launches]
            return partial(gpu.graph(bound, dependent and self.backend.target.dependent_launch), stream.ptr)

    def _grow(self, nbytes: int) -> None:
        """Noise of bfloat16 is finite when read as float32, too."""
        dtype = "float16" if self.program.inputs[0].dtype == "float16" else "bfloat16"
        self._arenas.append(arena := self._source.random((nbytes // 2,), dtype))
        if self._packed is not None:
            gpu = self.backend.gpu
            gpu.copy(address(arena), self._packed.ctypes.data, self._packed.nbytes, gpu.current_stream())

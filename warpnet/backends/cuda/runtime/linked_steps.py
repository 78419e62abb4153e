"""Runs a step on several linked GPUs. Each has its own arena, lanes and graphs, and is given the same inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from warpnet.backends.cuda.launch import Bound
from warpnet.backends.cuda.runtime.steps import CompiledGraphs, CudaStepRunner, PendingGraphs
from warpnet.backends.cuda.target import Target
from warpnet.core.dtypes import Array
from warpnet.core.program import Program

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend
    from warpnet.backends.cuda.runtime.link import NcclLink


class _LaterGraph:
    """One GPU's graph, which can be made only along with those of the others."""

    launch: Callable[..., None]

    def __init__(self, launches: Sequence[Bound]) -> None:
        self.launches = launches

    def __call__(self, *handles: int) -> None:
        self.launch(*handles)


class _Member(CudaStepRunner):
    def __init__(self, backend: "CudaBackend", link: "NcclLink", stream: Any) -> None:
        super().__init__(backend)
        self._link, self.stream = link, stream

    @property
    def target(self) -> Target:
        return self._link.target

    def graph(self, launches: Sequence[Bound]) -> _LaterGraph:
        return _LaterGraph(launches)


class LinkedStepRunner:
    """The `LinkedSteps` of GPUs."""

    def __init__(self, link: "NcclLink") -> None:
        self.link = link
        with link.quiet():
            self.members = [_Member(gpu, link, stream) for gpu, stream in zip(link.backends, link.streams, strict=True)]

    @property
    def scratch_bytes(self) -> int:
        return min(member.scratch_bytes for member in self.members)

    def release(self) -> None:
        with self.link.quiet():
            for member in self.members:
                member.release()

    def compile(self, programs: Sequence[Program]) -> "_Compiled":
        plans = [member.plan(program) for member, program in zip(self.members, programs, strict=True)]
        with self.link.quiet():
            steps = [build() for build in plans]
        together: Sequence[Any]
        for together in zip(*([part for lane in step.graphs for part in lane.parts] for step in steps), strict=True):
            for graph, launch in zip(together, self.link.capture([own.launches for own in together]), strict=True):
                graph.launch, graph.launches = launch, ()
        return _Compiled(self, steps)


class _Compiled:
    def __init__(self, runner: LinkedStepRunner, steps: Sequence[CompiledGraphs]) -> None:
        self._runner, self._steps = runner, steps
        self.scratch_bytes = max(step.scratch_bytes for step in steps)

    def start(self, array: Array) -> "_Pending":
        link, members = self._runner.link, self._runner.members
        lanes = [member.lanes[member.turn] for member in members]
        if any(lane.busy for lane in lanes):  # their last step was never collected
            link.wait([lane.end for lane in lanes])
        with link.quiet():
            for member, lane in zip(members, lanes, strict=True):
                member.arena.commit(self.scratch_bytes)  # so that a GPU without room is found before any has started
                lane.busy = False
            return _Pending(link, link.start([partial(step.start, array) for step in self._steps]))


class _Pending:
    def __init__(self, link: "NcclLink", own: Sequence[PendingGraphs]) -> None:
        self._link, self._own, self.late_input = link, own, own[0].late_input

    def resume(self) -> None:
        for other in self._own[1:]:
            assert other.late_input is not None
            other.late_input[...] = self.late_input
        self._link.start([own.resume for own in self._own])

    def results(self) -> list[Array]:
        self._link.wait([own.lane.end for own in self._own])
        for own in self._own[1:]:
            own.lane.busy = False
        return self._own[0].results()

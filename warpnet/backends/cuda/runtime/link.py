"""Joins GPUs through NCCL, so that a failure of one is an error for all rather than a wait without end.

A GPU's all-reduce spins until every other GPU has reached its own. So:

- Each GPU has one stream for all such work, and one lock covers every start. All GPUs thus see the sums in one order.
- Whatever may wait for a GPU, such as allocating or loading a kernel, takes that lock too.
- Each GPU's graphs are launched by a thread of its own, since a launch may block until the others have been made.
- A watchdog aborts NCCL when a GPU reports an error, or when work is left long after the last start.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import groupby
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.interface.structs import layout_of
from warpnet.backends.cuda.launch import Bound
from warpnet.backends.cuda.ops.all_reduce import ALL_REDUCE, AllReduceParams
from warpnet.backends.cuda.probe import require_same_process
from warpnet.backends.cuda.runtime import nccl
from warpnet.backends.cuda.runtime.linked_steps import LinkedStepRunner
from warpnet.backends.cuda.runtime.whole_waits import alone
from warpnet.backends.cuda.target import Target
from warpnet.core.backend import Backend
from warpnet.errors import DeviceError, UnsupportedError

if TYPE_CHECKING:
    from warpnet.backends.cuda.runtime.device import Device

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 120.0
_WATCH_SECONDS, _POLL_SECONDS = 0.1, 2e-5
_STARTS = threading.RLock()
_links: dict[tuple[Backend, ...], "NcclLink"] = {}


def link_of(devices: Sequence[Backend]) -> "NcclLink":
    """The link of these GPUs, which models share. One that has failed is replaced."""
    with _STARTS:
        if (link := _links.get(tuple(devices))) is None or link.failure:
            link = _links[tuple(devices)] = NcclLink(cast(Sequence[CudaBackend], devices))
        return link


@cache
def _stream_of(gpu: "Device") -> Any:
    with gpu.active():
        return gpu.new_stream()


class NcclLink:
    """The `Link` of some GPUs of one kind. After a `failure`, every use of it raises that."""

    def __init__(self, backends: Sequence[CudaBackend]) -> None:
        self.backends, self._gpus = backends, [backend.gpu for backend in backends]
        self._name = ",".join(backend.name for backend in backends)
        if len({(backend.target.multiprocessors, backend.target.hopper) for backend in backends}) > 1:
            raise UnsupportedError(
                f"{self._name} are different kinds of card, whose rounding could make them choose different tokens; "
                "list cards of one kind"
            )
        nccl.library()
        self.failure: str | None = None
        self.streams = list(map(_stream_of, self._gpus))
        self._communicators: nccl.Communicators | None = None
        self._started, self._last_start, self._calling = threading.Event(), 0.0, threading.Lock()
        self._failing = threading.Lock()
        self._inboxes: list[SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = [SimpleQueue() for _ in backends]
        for inbox in self._inboxes:
            threading.Thread(target=_work, args=[inbox], name="warpnet-rank", daemon=True).start()
        threading.Thread(target=self._watch, name="warpnet-watchdog", daemon=True).start()
        self.start([self._connect])

    @property
    def target(self) -> Target:
        """One for all, so that they choose the same kernels and round alike. NCCL has no dependent launch."""
        targets = [backend.target for backend in self.backends]
        room = tuple(min(sizes) for sizes in zip(*(target.cluster_room for target in targets), strict=True))
        return targets[0]._replace(dependent_launch=False, cluster_room=room)

    def step_runner(self) -> LinkedStepRunner:
        return LinkedStepRunner(self)

    @contextmanager
    def quiet(self) -> Iterator[None]:
        require_same_process()
        while not _STARTS.acquire(timeout=_WATCH_SECONDS):
            self._require_sound()
        try:
            self._require_sound()
            yield
        finally:
            _STARTS.release()

    def start(self, jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """Call each GPU's job in its own thread. If one fails, the others' work could never end, so the link fails."""
        with self.quiet(), alone():
            self._last_start = time.monotonic()
            futures: list[Future[_Result]] = [Future() for _ in jobs]
            try:
                for inbox, job, future in zip(self._inboxes, jobs, futures, strict=False):
                    inbox.put((job, future))
            finally:  # even after Ctrl-C, since the lock must be held until every GPU has been started
                self._finish(futures)
            return [future.result() for future in futures]

    def wait(self, events: Sequence[Any]) -> None:
        """Block until each GPU has reached its event. After an abort the results would be wrong, so that raises."""
        for gpu, event in zip(self._gpus, events, strict=True):
            while not (self.failure or self._has_ended(gpu, event)):
                time.sleep(_POLL_SECONDS)
        self._require_sound()

    def capture(self, launches: Sequence[Sequence[Bound]]) -> list[Callable[..., None]]:
        """A graph for each GPU, as `Device.graph` gives. NCCL's calls can enter a graph only by being captured."""
        runs = [[(sums, list(run)) for sums, run in groupby(own, _is_all_reduce)] for own in launches]
        graphs: list[Callable[..., None]] = []
        with self.quiet(), alone(), ExitStack() as captures:
            for gpu, stream in zip(self._gpus, self._capture_streams, strict=True):
                with gpu.active():
                    gpu.begin_capture(stream)
                captures.callback(_end_capture, gpu, stream, graphs)
            for parts in zip(*runs, strict=True):
                if parts[0][0]:
                    for calls in zip(*(run for _, run in parts), strict=True):
                        self._all_reduce(calls, self._capture_streams)
                    continue
                for gpu, stream, (_, run) in zip(self._gpus, self._capture_streams, parts, strict=True):
                    with gpu.active():
                        gpu.launch(run, stream)
        return graphs[::-1]

    def _connect(self) -> None:
        """A first sum makes NCCL take its memory now, and shows that the GPUs reach one another."""
        self._capture_streams, self._buffers = [], []
        for gpu in self._gpus:
            with gpu.active():
                self._capture_streams.append(gpu.new_stream())
                self._buffers.append(gpu.allocate(32, lasting=True))
        with self._gpus[0].active():
            self._communicators = nccl.Communicators([gpu.index for gpu in self._gpus])
            pairs = zip(self._buffers, self.streams, strict=True)
            self._communicators.all_reduce(4, [(own.address, own.address + 16, stream.ptr) for own, stream in pairs])
        for gpu, stream in zip(self._gpus, self.streams, strict=True):
            gpu.wait(stream)

    def _all_reduce(self, launches: Sequence[Bound], streams: Sequence[Any]) -> None:
        sources, outs, counts = zip(
            *(layout_of(AllReduceParams).format.unpack(x.params) for x in launches), strict=True
        )
        with self._calling, self._gpus[0].active():  # an abort frees the communicators
            self._require_sound()
            assert self._communicators
            self._communicators.all_reduce(counts[0], list(zip(sources, outs, (s.ptr for s in streams), strict=True)))

    def _finish(self, futures: Sequence[Future[Any]]) -> None:
        try:
            done, late = wait(futures, _PATIENCE_SECONDS, FIRST_EXCEPTION)
        except KeyboardInterrupt:
            self._finish(futures)
            raise
        if error := next(filter(None, (future.exception() for future in done)), None):
            self._fail(str(error))
        if late:
            self._fail(f"a GPU did not start its work within {_PATIENCE_SECONDS:.0f} seconds")
        self._started.set()

    def _has_ended(self, gpu: "Device", work: Any) -> bool:
        try:
            with gpu.active():
                return gpu.has_ended(work)
        except DeviceError as error:
            self._fail(str(error))

    def _watch(self) -> None:
        while self._started.wait() and not self.failure:
            time.sleep(_WATCH_SECONDS)
            self._started.clear()
            try:
                pairs = zip(self.backends, self.streams, strict=True)
                if busy := [backend.name for backend, stream in pairs if not self._has_ended(backend.gpu, stream)]:
                    self._started.set()
                    if time.monotonic() - self._last_start > _PATIENCE_SECONDS:
                        self._fail(f"{' and '.join(busy)} did not end a step within {_PATIENCE_SECONDS:.0f} seconds")
            except DeviceError:
                return

    def _fail(self, cause: str) -> NoReturn:
        with self._failing:
            if self.failure is None:
                self.failure = f"the model on {self._name} has stopped, and must be loaded again: {cause}"
                threading.Thread(target=self._abort, name="warpnet-abort", daemon=True).start()
        raise DeviceError(self.failure)

    def _abort(self) -> None:
        """A call to NCCL that is under way gets a moment to end, but may itself be waiting for the abort."""
        if self._calling.acquire(timeout=1):
            self._calling.release()
        for position in range(len(self._gpus)):
            if self._communicators:
                threading.Thread(target=self._communicators.abort, args=[position], daemon=True).start()

    def _require_sound(self) -> None:
        if self.failure:
            raise DeviceError(self.failure)


def _is_all_reduce(launch: Bound) -> bool:
    return launch.kernel == ALL_REDUCE


def _end_capture(gpu: "Device", stream: Any, graphs: list[Callable[..., None]]) -> None:
    with gpu.active():
        graphs.append(gpu.end_capture(stream))


def _work(inbox: "SimpleQueue[tuple[Callable[[], Any], Future[Any]]]") -> None:
    while True:
        _run(*inbox.get())  # a function, so that no job outlives its turn and keeps a model's memory


def _run(job: Callable[[], Any], future: "Future[Any]") -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)

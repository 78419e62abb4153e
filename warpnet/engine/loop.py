"""The thread that plans, submits and collects steps for all of a model's callers.

Callers reach it only through a queue, so that neither Ctrl-C nor a finaliser can interrupt a change of its state.
"""

import os
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from warpnet.core.backend import Backend, Pending
from warpnet.core.paging import Cache, StepCapacity
from warpnet.core.step import pack_step, unpack_step
from warpnet.core.tap import OPEN, TAP
from warpnet.core.tensor import Tensor
from warpnet.engine.memory import CacheMemory
from warpnet.engine.pager import Pager
from warpnet.engine.request import Request
from warpnet.engine.scheduler import Rules, Scheduler, Step
from warpnet.errors import DeviceError, NumericError
from warpnet.models import DecoderNetwork

GPU_STEP_TOKENS, GPU_SLOTS = 4096, 256
CPU_STEP_TOKENS, CPU_SLOTS = 512, 64
_CLOSING_SECONDS = 10


class Counters(NamedTuple):
    """The present state of an engine, then its totals."""

    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    cache_bytes: int = 0
    steps: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    """Those of `prompt_tokens` that were found in the cache."""
    generated_tokens: int = 0
    preemptions: int = 0


def _step(network: DecoderNetwork, cache: Cache, capacity: StepCapacity, packed: Tensor) -> Tensor:
    ids, positions, histories = unpack_step(capacity, packed)
    return network.step(ids, positions, cache, histories)


def _not_finite(dtype: str) -> NumericError:
    cure = (
        "the model's values overflow float16, so load it with dtype='bfloat16' or dtype='float32'"
        if dtype == "float16"
        else f"{dtype} has float32's range, so no other dtype would help; the weights are probably damaged"
    )
    return NumericError(f"the logits are not finite: {cure}")


class Engine:
    """Continues sequences with one network until it is closed. Any thread may call it."""

    def __init__(self, network: DecoderNetwork, backend: Backend, dtype: str) -> None:
        self._on_gpu = backend.replays_graphs
        step_tokens, slots = (GPU_STEP_TOKENS, GPU_SLOTS) if self._on_gpu else (CPU_STEP_TOKENS, CPU_SLOTS)
        self._memory = memory = CacheMemory(network, backend, dtype, slots)
        rules = Rules(step_tokens, slots, network.position_offset, memory.no_room, partial(_not_finite, dtype))
        self._scheduler = Scheduler(Pager(memory.grow, memory.most_kept), rules)
        self._runner = backend.runner(partial(_step, network, memory.cache), ordered=True)
        self._unbound_step = partial(_step, network)
        self._inbox: SimpleQueue[tuple[Callable[[Request], None], Sequence[Request]] | None] = SimpleQueue()
        self._cancel = partial(self._scheduler.end, reason="cancelled")
        self._in_flight: tuple[Step, Pending] | None = None
        self._steps, self._process, self._closed = 0, os.getpid(), False
        self._thread = threading.Thread(target=self._serve, name="warpnet-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests, which can then share their first step."""
        self.require_same_process()
        if self._closed:  # no one would answer
            raise DeviceError("Python is exiting, and the model has stopped; generate before atexit's functions run")
        self._inbox.put((self._scheduler.add, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """End those of the requests that have not ended. It does not wait, and a finaliser may call it."""
        self._inbox.put((self._cancel, requests))

    def close(self) -> None:
        """Cancel every request and end the thread."""
        self._closed = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS)

    def require_same_process(self) -> None:
        """A thread does not survive a fork; fail at once rather than wait for it."""
        if os.getpid() != self._process:
            raise DeviceError(
                "this process was forked from one in which the model had generated; load the model again, or start "
                "workers with multiprocessing's 'spawn' method"
            )

    def counters(self) -> Counters:
        """The counters, read without stopping the thread, so that they may be a step apart."""
        scheduler = self._scheduler
        return Counters(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            held_pages=scheduler.pager.held,
            cache_bytes=self._memory.nbytes,
            steps=self._steps,
            prompt_tokens=scheduler.prompt_tokens,
            reused_tokens=scheduler.reused_tokens,
            generated_tokens=scheduler.generated_tokens,
            preemptions=scheduler.preemptions,
        )

    def _serve(self) -> None:
        scheduler, inbox = self._scheduler, self._inbox
        while True:
            busy = self._in_flight or scheduler.running or scheduler.waiting
            if busy and inbox.empty():
                try:
                    self._advance()
                except Exception as error:  # of no one step, as when the driver fails to say how much memory is free
                    self._end_all("error", error)
            elif not self._read_inbox():
                break
            if scheduler.ended:
                self._announce()
        self._end_all("cancelled")
        self._announce()
        self._advance()  # the cache must outlive the step in flight

    def _read_inbox(self) -> bool:
        """Wait for one message and act on it. Returns whether to go on."""
        if (message := self._inbox.get()) is None:
            return False
        act, requests = message
        for request in requests:
            act(request)
        return True

    def _advance(self) -> None:
        """Start a step, and collect the one before it; a GPU is thus never left waiting for the host."""
        due, step = self._in_flight, self._scheduler.plan()
        started = None if step is None else self._start(step)
        if self._on_gpu:
            self._in_flight = started
        else:
            due = started
        if due is not None:
            try:
                sampled = due[1].result().tolist()
            except Exception as error:
                self._scheduler.fail(due[0], error)
            else:
                self._scheduler.complete(due[0], sampled)

    def _start(self, step: Step) -> tuple[Step, Pending] | None:
        try:
            if OPEN:
                self._note(step)
            capacity, packed = pack_step(step.entries, padded=self._on_gpu)
            pending = step.stays[0].request.context.run(self._runner.submit, capacity, packed, rows=len(step.entries))
        except Exception as error:
            self._scheduler.fail(step, error)
            return None
        self._steps += 1
        return step, pending

    def _note(self, step: Step) -> None:
        """Tell each profile that has a request in the step."""
        for tap in filter(None, {stay.request.context.get(TAP) for stay in step.stays}):
            step.stays[0].request.context.run(tap.note_step, self._unbound_step, self._memory.cache, step.entries)

    def _end_all(self, reason: str, error: Exception | None = None) -> None:
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self._scheduler.end(request, reason, error)

    def _announce(self) -> None:
        ended, self._scheduler.ended = self._scheduler.ended, []
        for request in ended:
            try:
                request.on_end(request)
            except Exception:  # there is no one left to raise it to
                traceback.print_exc()

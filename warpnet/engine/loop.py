"""The thread that plans, submits and collects steps for all of a model's callers.

Callers reach it only through a queue, so that neither Ctrl-C nor a finaliser can interrupt a change of its state.
"""

import os
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from warpnet.core.backend import Backend, PendingStep
from warpnet.core.dtypes import Array
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.ops.speculate import MOST_DRAFTS
from warpnet.core.sampling import DRAW
from warpnet.core.tap import OPEN, TAP
from warpnet.engine.budget import Budget
from warpnet.engine.cache import Cache, CacheLayout
from warpnet.engine.forecast import Forecast
from warpnet.engine.graphs import StepGraphs
from warpnet.engine.program import StepProgram, StepResults
from warpnet.engine.request import Constraint, Request
from warpnet.engine.results import Collector
from warpnet.engine.running import Step
from warpnet.engine.scheduler import Rules, Scheduler
from warpnet.engine.speculation import Speculation, depth_chooser
from warpnet.engine.step import pack, shape_of
from warpnet.errors import DeviceError, NumericError
from warpnet.models import DecoderNetwork

if TYPE_CHECKING:
    from warpnet.engine.hearing import Hearing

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
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class _Started(NamedTuple):
    step: Step
    pending: PendingStep
    fields: list[str]


def _not_finite(dtype: str) -> NumericError:
    cure = (
        "the model's values overflow float16, so load it with dtype='bfloat16' or dtype='float32'"
        if dtype == "float16"
        else f"{dtype} has float32's range, so no other dtype would help; the weights are probably damaged"
    )
    return NumericError(f"the logits are not finite: {cure}")


class Engine:
    """Continues sequences with one network until it is closed. Any thread may call it.

    `most_bytes` bounds its cache and scratch together. A speech model has a `hearing`, whose slots its requests name.
    """

    def __init__(
        self,
        network: DecoderNetwork,
        backend: Backend,
        speculation: Speculation | None = None,
        most_bytes: int | None = None,
        hearing: "Hearing | None" = None,
        fp8_cache: bool = False,
    ) -> None:
        traits, draft, kernels = backend.traits, speculation.draft if speculation else None, KERNEL_CHOICE.get()
        self._traits, self._runner = traits, backend.step_runner()
        self._budget = budget = Budget(backend, self._runner, most_bytes)
        most_drafts = speculation.depth or MOST_DRAFTS if speculation else 0
        layout = CacheLayout([*network.states, *(draft.states if draft else ())], most_drafts, fp8_cache)
        self._cache = Cache(layout, backend, network.max_tokens, budget.sequences, budget.room)
        self._program = StepProgram(network, draft, layout, self._cache.tensors, hearing)
        self._graphs = graphs = StepGraphs(self._program, self._runner, pads=traits.pads_to_buckets)
        budget.fit(lambda shape: graphs.get(shape, kernels).compiled.scratch_bytes)
        depths = speculation and depth_chooser(network, speculation, traits.ridge_rows, budget.sequences)
        self._forecast = Forecast(budget.largest, depths.depths if depths else ())
        if traits.pads_to_buckets:
            for shape in self._forecast.standby():
                graphs.get(shape, kernels)
            graphs.order(self._forecast.lone(), kernels)

        rules = Rules(budget.step_tokens, traits.shared_step_tokens, budget.sequences, network.position_offset, depths)
        self._scheduler = Scheduler(self._cache, rules._replace(chunk_tokens=layout.chunk_tokens(budget.step_tokens)))
        self._collector = Collector(self._scheduler, partial(_not_finite, network.states[0].dtype))
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._in_flight: _Started | None = None
        self._idle_seconds: float | None = None
        self._steps, self._process, self._closed = 0, os.getpid(), False
        self._thread = threading.Thread(target=self._serve, name="warpnet-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue one caller's requests, which can then share their first step."""
        self.require_same_process()
        if self._closed:  # no one would answer
            raise DeviceError("Python is exiting, and the model has stopped; generate before atexit's functions run")
        self._inbox.put(partial(self._add, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """End those of the requests that have not ended. It does not wait, and a finaliser may call it."""
        self._inbox.put(partial(self._end, requests, "cancelled"))

    def warm_up(self) -> None:
        """Compile the usual shapes now, so that not even a lone request waits for one."""
        if self._traits.pads_to_buckets:
            for shape in self._forecast.usual():
                self._graphs.get(shape, KERNEL_CHOICE.get())

    def release_when_idle(self, seconds: float | None) -> None:
        """Give the cache and the scratch back whenever no request has come for this long; None keeps them."""
        self._inbox.put(partial(setattr, self, "_idle_seconds", seconds))

    def close(self) -> None:
        """Cancel every request and end the thread."""
        self._closed = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread and not self._graphs.is_compiler_thread():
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
        scheduler, collector = self._scheduler, self._collector
        return Counters(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            held_pages=self._cache.held_pages,
            cache_bytes=self._cache.nbytes,
            steps=self._steps,
            prompt_tokens=scheduler.prompt_tokens,
            reused_tokens=scheduler.reused_tokens,
            generated_tokens=collector.generated_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=collector.drafted_tokens,
            accepted_tokens=collector.accepted_tokens,
        )

    def _serve(self) -> None:
        scheduler = self._scheduler
        while True:
            try:
                if (self._in_flight or scheduler.callers) and self._inbox.empty():
                    self._advance()
                elif act := self._next_message():
                    act()
                else:
                    break
            except Exception as error:  # of no one step, as when the driver fails to say how much memory is free
                self._end([*scheduler.running, *scheduler.waiting], "error", error)
                with suppress(Exception):  # pages are forgotten before the device is asked for anything
                    self._cache.clear()  # a step that was half planned has published pages that it will never fill
            if scheduler.ended:
                self._announce()
        self._end([*scheduler.running, *scheduler.waiting], "cancelled")
        self._announce()
        self._graphs.close()
        self._advance()  # the cache must outlive the step in flight

    def _next_message(self) -> Callable[[], object] | None:
        holds_memory = self._cache.nbytes or self._runner.scratch_bytes
        try:
            return self._inbox.get(timeout=self._idle_seconds if holds_memory else None)
        except Empty:
            return self._release

    def _add(self, requests: Sequence[Request]) -> None:
        scheduler = self._scheduler
        scheduler.add(requests)
        if requests and self._traits.pads_to_buckets:
            sequences = len(scheduler.running) + len(scheduler.waiting)
            self._graphs.order(self._forecast.after(requests, sequences, len(scheduler.callers)), requests[0].kernels)

    def _release(self) -> None:
        self._cache.clear()
        self._runner.release()
        if self._program.hearing:
            self._program.hearing.release()

    def _advance(self) -> None:
        """Start a step, and collect the one before it; a GPU is thus never left waiting for the host.

        Masks need the tokens of the one before, but only the sampler needs the masks.
        """
        due, step = self._in_flight, self._scheduler.plan()
        started = self._in_flight = None if step is None else self._start(step)
        if due:
            self._collect(due)
        if started and started.pending.late_input is not None:
            self._fill_masks(started.step, started.pending.late_input)
            self._resume(started)
        if started and self._in_flight and not self._traits.runs_ahead:
            self._in_flight = None
            self._collect(started)

    def _start(self, step: Step) -> _Started | None:
        try:
            if OPEN:
                self._note(step)
            # A caller that is alone gets the same graphs each time, so its results repeat to the bit.
            alone = len(self._scheduler.callers) == 1
            graph = self._graphs.get(shape_of(step.entries, step.drafts), step.kernels, exact=alone)
            pending = graph.compiled.start(pack(step.entries, graph.shape))
        except Exception as error:
            self._scheduler.withdraw(step, error)
            return None
        self._steps += 1
        return _Started(step, pending, graph.fields)

    def _resume(self, started: _Started) -> None:
        try:
            started.pending.resume()
        except Exception as error:
            self._in_flight = None
            self._collector.fail(started.step, error)

    def _collect(self, started: _Started) -> None:
        try:
            results = StepResults(**dict(zip(started.fields, started.pending.results(), strict=True)))
        except Exception as error:
            self._collector.fail(started.step, error)
        else:
            self._collector.complete(started.step, results)

    def _fill_masks(self, step: Step, masks: Array) -> None:
        kinds: defaultdict[type[Constraint], dict[int, Constraint]] = defaultdict(dict)
        for index, (sequence, entry) in enumerate(zip(step.sequences, step.entries, strict=True)):
            if (constraint := sequence.request.constraint) and DRAW in entry.targets[-1:]:
                if sequence.live:
                    kinds[type(constraint)][index] = constraint
                else:  # its token is still drawn, and then discarded
                    masks[index] = -1
        for kind, constraints in kinds.items():
            for index, error in kind.fill_masks(constraints, masks).items():
                self._scheduler.end(step.sequences[index].request, "error", error)
                masks[index] = -1

    def _note(self, step: Step) -> None:
        """Tell each profile that has a request in the step."""
        contexts = {sequence.request.context.get(TAP): sequence.request.context for sequence in step.sequences}
        for tap, context in contexts.items():
            if tap:
                context.copy().run(tap.note_step, self._program, step.entries, step.drafts)

    def _end(self, requests: Sequence[Request], reason: str, error: Exception | None = None) -> None:
        for request in requests:
            self._scheduler.end(request, reason, error)

    def _announce(self) -> None:
        ended, self._scheduler.ended = self._scheduler.ended, []
        for request in ended:
            try:
                request.on_end(request)
            except Exception:  # there is no one left to raise it to
                traceback.print_exc()

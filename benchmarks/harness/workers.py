"""Runs cases in worker processes, so that peers compile side by side and a crash or a hang costs only one row.

Separate processes also keep CUPTI, which slows every launch once it has started, away from the host timings.
"""

import contextlib
import multiprocessing
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness.cases import Case, Figures

_MOST_PROCESSES = 3  # a worker stops restarting after this many, or a crash in every row would cost minutes


class Worker:
    """A process for `cases`. It starts to prepare them at once."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self._errors = [""] * len(cases)
        self._started = 0
        self._start()
        self._pipe.send([case.prepare for case in cases])

    def wait_until_prepared(self, deadline: float) -> None:
        """Wait, at most until `time.monotonic()` reaches `deadline`. Cases that are not prepared by then fail."""
        for index in range(len(self._cases)):
            self._errors[index] = self._receive(deadline)[1] if self._running else "its process ended while preparing"

    def measure(self, case: Case) -> Figures:
        """The figures of one of this worker's cases, or its error."""
        if error := self._errors[self._cases.index(case)]:
            return Figures(error=error)
        limit_s = case.limit_s
        if not self._running:
            if self._started == _MOST_PROCESSES:
                return Figures(error=f"skipped after {_MOST_PROCESSES} processes were lost")
            self._start()
            limit_s += 20  # to import and prepare again
        self._pipe.send([case.measure])
        figures, error = self._receive(time.monotonic() + limit_s)
        return Figures(error=error) if error else figures

    def stop(self) -> None:
        """End the process, which frees its GPU memory."""
        self._running = False
        self._pipe.close()
        self._process.join(0.1)  # long enough to release its locks; unloading PyTorch would take seconds
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        self._running = True
        self._started += 1

    def _receive(self, deadline: float) -> tuple[Any, str]:
        figures, error, usable = None, "it ran out of time", False
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                figures, error, usable = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            error = f"its process died with status {self._process.exitcode}"
        if not usable:
            self.stop()
        return figures, error


def _serve(pipe: Connection) -> None:
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            attempt = cache(_attempt)  # cases that share a `prepare` also share its failure, which may be slow
            for function in pipe.recv():
                pipe.send(attempt(function))


def _attempt(function: Callable[[], object]) -> tuple[Figures | None, str, bool]:
    """The figures, the error, and whether this process can go on."""
    try:
        result = function()
    except Exception as error:
        traceback.print_exc(limit=-3)
        summary = str(error).strip().partition("\n")[0][:300]
        return None, f"{type(error).__name__}: {summary}", _gpu_usable()
    return result if isinstance(result, Figures) else None, "", True


def _gpu_usable() -> bool:
    """A fault in a kernel spoils every later CUDA call of its process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True

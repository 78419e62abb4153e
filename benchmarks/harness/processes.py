"""Fresh interpreters, a lock between processes, and a deadline within one."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

# No library's start should include asking the hub for news, or compiling its own source.
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}


def run_module(module: str, *arguments: object, variables: Mapping[str, str], limit_s: float) -> Any:
    """The JSON on the last line that `module` prints, with these environment variables added."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **variables}, capture_output=True, text=True, timeout=limit_s
    )
    if done.returncode:
        print(done.stderr[-2000:], file=sys.stderr)
        reason = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"{module} ended with status {done.returncode}: {reason}")
    return json.loads(done.stdout.splitlines()[-1])


def python_path(first: Path) -> str:
    """A value for PYTHONPATH under which the packages in `first` win over all others."""
    return os.pathsep.join(filter(None, [str(first.resolve()), os.environ.get("PYTHONPATH")]))


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait until no other process holds `path`, and hold it. A process that dies lets go."""
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Raise `TimeoutError` in the main thread at this `time.monotonic()`, then each second in case it is caught."""

    def interrupt(*_: object) -> None:
        raise TimeoutError("it ran out of time")

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3), 1)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)

"""One engine through a list of workloads, in a fresh process. `run` starts it, and `main` is that process.

Each outcome is printed and appended to a file as it comes, so a crash or a hang loses only the workloads after it.
"""

import contextlib
import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.processes import ROOT
from benchmarks.harness.prompts import Prompts
from benchmarks.load.engine import Engine
from benchmarks.load.workloads import Arrivals, FirstReply, Outcome, Workload

LIMIT_S = 600
_START_LIMIT_S = 240  # vLLM compiles the model first
_WORKLOAD_LIMIT_S = 45  # beyond the time for which requests keep arriving


class Trial(NamedTuple):
    """`engine(folder, device)` runs the workloads in order, after its first reply. `label` starts each printed line."""

    label: str
    engine: Callable[[Path, str], Engine]
    folder: Path
    device: str
    vocabulary: int
    workloads: Sequence[Workload]


def run(trial: Trial, variables: Mapping[str, str]) -> dict[Workload, Outcome | str]:
    """The outcome or the error of `FirstReply` and of each workload, with these environment variables added."""
    with tempfile.TemporaryDirectory() as scratch:
        plan, log = Path(scratch) / "trial.pickle", Path(scratch) / "outcomes.jsonl"
        plan.write_bytes(pickle.dumps(trial))
        log.touch()
        # `timeout` also puts the engine's processes in a group of their own, by which they are all ended.
        command = ["timeout", "--kill-after=5", LIMIT_S, sys.executable, "-m", __name__, plan, log, time.monotonic()]
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env={**os.environ, **variables})
        try:
            status = process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    workloads = [FirstReply(), *trial.workloads]
    outcomes: dict[Workload, Outcome | str] = dict.fromkeys(workloads, f"its process ended with status {status}")
    for workload, line in zip(workloads, lines, strict=False):
        outcomes[workload] = line if isinstance(line, str) else Outcome(*line)
    return outcomes


def main(plan: str, log: str, began: str) -> None:
    """`began` is the `time.monotonic()` before this process started."""
    trial: Trial = pickle.loads(Path(plan).read_bytes())
    prompts = Prompts(trial.vocabulary)
    faulthandler.dump_traceback_later(_START_LIMIT_S, exit=True)
    with contextlib.closing(trial.engine(trial.folder, trial.device)) as engine, open(log, "w") as file:
        for workload in [FirstReply(), *trial.workloads]:
            arriving_s = workload.count / workload.rate if isinstance(workload, Arrivals) else 0
            faulthandler.dump_traceback_later(arriving_s + _WORKLOAD_LIMIT_S, exit=True)
            try:
                outcome = workload.run(engine, prompts)
            except Exception as error:
                traceback.print_exc(limit=-3)
                print(json.dumps(f"{type(error).__name__}: {error}"[:300]), file=file, flush=True)
                continue
            if isinstance(workload, FirstReply):
                outcome.seconds["start"] = outcome.seconds.pop("ended") - float(began)
            print(json.dumps(outcome), file=file, flush=True)
            figures = ", ".join(f"{name} {1000 * seconds:,.2f} ms" for name, seconds in outcome.seconds.items())
            print(f"{trial.label}, {workload}: {figures} (not yet checked)", flush=True)
    os._exit(0)  # unloading PyTorch takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])

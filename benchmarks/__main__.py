"""Time WarpNet against its peers, and write one JSON file for each part."""

import argparse
import contextlib
import importlib
import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.cases import Case, Setup
from benchmarks.harness.results import Result, Row
from benchmarks.harness.workers import Worker
from benchmarks.parts import GPU_PARTS, PARTS
from benchmarks.report import tables

Job = tuple[Worker, list[Case]]

_SHARED_MEMORY, _AMPLE_BYTES = Path("/dev/shm"), 40e9  # twice the decoders' checkpoints


def main() -> int:
    """Run the chosen parts. The exit status is 1 if any row failed."""
    options = _parse()
    began = time.monotonic()
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="warpnet-benchmarks-") as scratch, contextlib.ExitStack() as cleanup:
        roomy = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > _AMPLE_BYTES
        decoders = tempfile.TemporaryDirectory(prefix="warpnet-decoders-", dir=_SHARED_MEMORY if roomy else scratch)
        folders, deadline = (Path(scratch), Path(cleanup.enter_context(decoders))), began + options.prepare_limit
        setup = Setup(*folders, deadline, options.tokenizers_path, options.skip_tuned_decoders)
        jobs = {part: _start(part, setup, cleanup) for part in dict.fromkeys(options.parts or GPU_PARTS)}
        for worker, _ in itertools.chain(*jobs.values()):
            worker.wait_until_prepared(deadline)
        print(f"Prepared after {time.monotonic() - began:.0f} s", flush=True)
        for part, its_jobs in jobs.items():
            result = Result(part, results.describe_run(gpu=part in GPU_PARTS), _measure(its_jobs))
            results.save(result, options.results)
            rows += result.rows
            for group, members in tables.by_group(result.rows).items():
                print(f"\n{group}\n{tables.group_table(members)}")
            print(f"Finished {part} after {time.monotonic() - began:.0f} s", flush=True)
    print(f"\n{tables.summary_table(rows)}")
    return int(any(row.figures.error for row in rows))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default those that need a GPU")
    add("--results", type=Path, default=results.FOLDER, metavar="DIR", help="where the JSON files go")
    add("--tokenizers-path", type=Path, metavar="DIR", help="a `pip install --target` of tokenizers 1.x, for texts")
    add("--prepare-limit", type=float, default=180, metavar="SECONDS", help="the time allowed for compiling the peers")
    add("--skip-tuned-decoders", action="store_true", help="time WarpNet alone in the decoders part")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if options.tokenizers_path and not (options.tokenizers_path / "tokenizers").is_dir():
        parser.error(f"--tokenizers-path: {options.tokenizers_path} holds no tokenizers package")
    return options


def _start(part: str, setup: Setup, cleanup: contextlib.ExitStack) -> list[Job]:
    try:
        cases = importlib.import_module(f"benchmarks.parts.{part}").cases(setup)
    except ModuleNotFoundError as error:
        sys.exit(f"{part} needs {error.name}; install the peers with: pip install '.[bench]'")
    jobs = []
    for _, sharing in itertools.groupby(cases, lambda case: case.process):
        members = list(sharing)
        worker = Worker(members)
        cleanup.callback(worker.stop)
        jobs.append((worker, members))
    return jobs


def _measure(jobs: list[Job]) -> list[Row]:
    rows = []
    for worker, cases in jobs:
        rows += [Row(case.group, case.name, worker.measure(case)) for case in cases]
        worker.stop()
    return rows


if __name__ == "__main__":
    sys.exit(main())

"""Time WarpNet against its peers, and write one JSON file for each part."""

import argparse
import contextlib
import importlib
import itertools
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import chats, results
from benchmarks.harness.cases import Case, Setup
from benchmarks.harness.results import Result, Row
from benchmarks.harness.workers import Worker
from benchmarks.parts import GPU_PARTS, PARTS, SMALL_PARTS
from benchmarks.report import tables

Job = tuple[Worker, list[Case]]

_SHARED_MEMORY = Path("/dev/shm")
_CHECKPOINT_BYTES = 80e9  # of all the parts
_PARTIAL_RESULTS = results.ROOT / "build" / "benchmarks"


def main() -> int:
    """Run the chosen parts. The exit status is 1 if any row failed."""
    options = _parse()
    began = time.monotonic()
    rows: list[Row] = []
    with contextlib.ExitStack() as cleanup:
        setup = _setup(options, began + options.prepare_limit, cleanup)
        jobs = {part: _start(part, setup, cleanup) for part in options.parts}
        if not any(jobs.values()):
            sys.exit("no row matches every --only")
        for worker, _ in itertools.chain(*jobs.values()):
            worker.wait_until_prepared(setup.prepare_deadline)
        print(f"Prepared after {time.monotonic() - began:.0f} s", flush=True)
        for part in filter(jobs.get, jobs):
            measured = _measure(part, jobs[part], setup, options.results)
            rows += measured
            for group, members in tables.by_group(measured).items():
                print(f"\n{group}\n{tables.group_table(members)}")
            print(f"Finished {part} after {time.monotonic() - began:.0f} s", flush=True)
    print(f"\n{tables.summary_table(rows)}\n\nThe results are in {options.results}")
    return int(any(row.figures.error for row in rows))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default those that need a GPU")
    add("--only", action="append", default=[], metavar="REGEX", help='run the rows whose "group, case" matches each')
    add("--results", type=Path, metavar="DIR", help="where the JSON files go")
    add("--checkpoints", type=Path, metavar="DIR", help="keep the random decoders here, for later runs to use")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs some parts at a small size")
    add("--tokenizers-path", type=Path, metavar="DIR", help="a `pip install --target` of tokenizers 1.x, for texts")
    add("--prepare-limit", type=float, default=180, metavar="SECONDS", help="the time allowed for compiling the peers")
    add("--skip-tuned-decoders", action="store_true", help="time WarpNet alone in the decoders part")
    add("--vllm-path", type=Path, metavar="DIR", help="a `pip install --target` of vLLM, for load")
    add("--llama-cpp-path", type=Path, metavar="DIR", help="llama.cpp's libraries and GGUF files, for the CPU")
    add("--skip-vllm", action="store_true", help="use vLLM's stored figures even where it is installed")
    add("--requests", type=int, metavar="N", help="how many requests arrive in load; a p99 needs several hundred")
    add("--speculation-model", default=chats.MODEL, metavar="MODEL", help="the chat model's name or folder")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    runnable = SMALL_PARTS if options.device == "cpu" else GPU_PARTS
    options.parts = sorted(set(options.parts or runnable), key=PARTS.index)
    if too_large := [part for part in options.parts if part in GPU_PARTS and part not in runnable]:
        parser.error(f"{too_large[0]} needs a GPU; --device cpu runs {', '.join(SMALL_PARTS)}")
    if options.tokenizers_path and not (options.tokenizers_path / "tokenizers").is_dir():
        parser.error(f"--tokenizers-path: {options.tokenizers_path} holds no tokenizers package")
    if options.vllm_path and not (options.vllm_path / "vllm").is_dir():
        parser.error(f"--vllm-path: {options.vllm_path} holds no vllm package")
    if options.requests is not None and options.requests < 1:
        parser.error(f"--requests must be at least 1, not {options.requests}")
    for pattern in options.only:
        try:
            re.compile(pattern)
        except re.error as error:
            parser.error(f"--only {pattern!r}: {error}")
    if options.results is None:  # only a standard run replaces the published results
        standard = options.device == "cuda" and not options.only and not options.requests
        options.results = results.FOLDER if standard else _PARTIAL_RESULTS
    return options


def _setup(options: argparse.Namespace, prepare_deadline: float, cleanup: contextlib.ExitStack) -> Setup:
    def temporary(parent: Path | None) -> Path:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="warpnet-benchmarks-", dir=parent)))

    fits_in_memory = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > 1.25 * _CHECKPOINT_BYTES
    checkpoints = options.checkpoints or temporary(_SHARED_MEMORY if fits_in_memory else None)
    checkpoints.mkdir(parents=True, exist_ok=True)
    return Setup(
        scratch=temporary(None),
        checkpoints=checkpoints.resolve(),
        prepare_deadline=prepare_deadline,
        device=options.device,
        only=tuple(options.only),
        tokenizers_path=options.tokenizers_path,
        skip_tuned_decoders=options.skip_tuned_decoders,
        vllm_path=options.vllm_path,
        llama_cpp_path=options.llama_cpp_path,
        skip_vllm=options.skip_vllm,
        requests=options.requests,
        speculation_model=options.speculation_model,
    )


def _start(part: str, setup: Setup, cleanup: contextlib.ExitStack) -> list[Job]:
    try:
        cases = importlib.import_module(f"benchmarks.parts.{part}").cases(setup)
    except ModuleNotFoundError as error:
        sys.exit(f"{part} needs {error.name}; install the peers with: pip install '.[bench]'")
    jobs = []
    selected = [case for case in cases if setup.selects(case.group, case.name)]
    for _, sharing in itertools.groupby(selected, lambda case: case.process):
        members = list(sharing)
        worker = Worker(members)
        cleanup.callback(worker.stop)
        jobs.append((worker, members))
    return jobs


def _measure(part: str, jobs: list[Job], setup: Setup, folder: Path) -> list[Row]:
    """The part's rows. Its file is rewritten after each, and under `--only` it keeps the rows that are not run."""
    context = results.describe_run(gpu=part in GPU_PARTS and setup.device == "cuda", extra_path=setup.vllm_path)
    kept = [row for old in results.load(folder) if old.part == part for row in old.rows] if setup.only else []
    rows = []
    for worker, cases in jobs:
        for case in cases:
            rows.append(Row(case.group, case.name, worker.measure(case)))
            results.save(Result(part, context, results.merge(kept, rows)), folder)
        worker.stop()
    return rows


if __name__ == "__main__":
    sys.exit(main())

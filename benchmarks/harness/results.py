"""One JSON file for each part: its rows, and the machine and test outcome they came with."""

import datetime
import itertools
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import warpnet as wn
from benchmarks.harness.cases import Figures
from benchmarks.harness.processes import ROOT
from benchmarks.parts import PARTS
from warpnet.backends.native.library import variants

FOLDER = ROOT / "benchmarks" / "results"
GPU_CHECK = ROOT / "build" / "gpu-check"

_LIBRARIES = ("numpy", "tokenizers", "torch", "transformers", "sentence-transformers")
_GPU_LIBRARIES = ("cupy-cuda13x", "triton", "nvidia-cublas", "nvidia-cudnn-cu13", "vllm")


@dataclass(frozen=True)
class Row:
    """A case's figures."""

    group: str
    name: str
    figures: Figures


@dataclass(frozen=True)
class Result:
    """One run of one part."""

    part: str
    context: dict[str, Any]
    rows: Sequence[Row]


def save(result: Result, folder: Path) -> None:
    """Write `result` to its part's file."""
    folder.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(asdict(result)), parse_float=lambda text: float(f"{float(text):.5g}"))
    text = json.dumps(rounded, indent=1, ensure_ascii=False)
    (folder / f"{result.part}.json").write_text(text + "\n", encoding="utf-8")


def load(folder: Path) -> list[Result]:
    """The results in `folder`, in the order of the parts."""
    results = []
    for part in PARTS:
        if (path := folder / f"{part}.json").exists():
            stored = json.loads(path.read_text(encoding="utf-8"))
            rows = [Row(row["group"], row["name"], Figures(**row["figures"])) for row in stored["rows"]]
            results.append(Result(part, stored["context"], rows))
    return results


def merge(old: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """The `old` rows, each replaced by a `new` one of the same case, and then the rest of the new."""
    return list({(row.group, row.name): row for row in [*old, *new]}.values())


def describe_run(*, gpu: bool, extra_path: Path | None = None) -> dict[str, Any]:
    """The date, the hardware, library versions and, for a GPU, how its tests went.

    A library is also looked for in `extra_path`.
    """
    versions = {"python": platform.python_version(), "warpnet": wn.__version__}
    path = [*sys.path, str(extra_path)] if extra_path else sys.path
    for library in (*_LIBRARIES, *(_GPU_LIBRARIES if gpu else ["onnxruntime"])):
        for found in itertools.islice(metadata.distributions(name=library, path=path), 1):
            versions[library] = found.version
    host = _host() if gpu else f"{_host()} ({_cpu_kernels()})"
    context = {"date": datetime.date.today().isoformat(), "host": host, "versions": versions}
    return {**context, **_card(), "checks": check_outcomes(GPU_CHECK)} if gpu else context


def check_outcomes(folder: Path) -> dict[str, str]:
    """What the GPU tests' JUnit file and compute-sanitizer's logs in `folder` say, for those that exist."""
    outcomes = {}
    if (path := folder / "tests.xml").exists():
        outcomes["GPU tests"] = _test_outcome(path)
    for tool in ("memcheck", "racecheck"):
        if (path := folder / f"{tool}.log").exists():
            outcomes[tool] = _sanitizer_outcome(tool, path.read_text(errors="replace"))
    return outcomes


def _sanitizer_outcome(tool: str, log: str) -> str:
    """A program that fails under the sanitizer still gets "0 errors", so the Makefile adds a line with its status."""
    summary = "; ".join(dict.fromkeys(re.findall(r"(?:ERROR|RACECHECK) SUMMARY: (.+)", log))) or "did not finish"
    failure = re.search(rf"{tool} (FAILED.*)", log)
    return f"{failure[1]} ({summary})" if failure else summary


def _test_outcome(path: Path) -> str:
    try:
        suites = list(ElementTree.parse(path).iter("testsuite"))
    except ElementTree.ParseError:
        return "did not finish"
    tests, failures, errors, skipped = (
        sum(int(suite.get(key, 0)) for suite in suites) for key in ("tests", "failures", "errors", "skipped")
    )
    return f"{tests - failures - errors - skipped} passed, {failures + errors} failed, {skipped} skipped"


def _host() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def _cpu_kernels() -> str:
    return next(iter(variants()), "numpy").upper().replace("_", " ")


def _card() -> dict[str, str]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return {"card": "unknown", "driver": "unknown"}
    card, _, driver = lines.partition("\n")[0].rpartition(", ")
    return {"card": card, "driver": driver}

"""What a part hands to the runner, and the rows of figures that come back."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import chats

WARPNET = "WarpNet"


@dataclass(frozen=True)
class Setup:
    """What the command line gives every part."""

    scratch: Path
    """A folder that is deleted after the run."""
    checkpoints: Path
    """Where the random decoders are kept."""
    prepare_deadline: float
    """By `time.monotonic`, which is the same in every process."""
    device: str = "cuda"
    only: tuple[str, ...] = ()
    tokenizers_path: Path | None = None
    skip_tuned_decoders: bool = False
    vllm_path: Path | None = None
    llama_cpp_path: Path | None = None
    skip_vllm: bool = False
    requests: int | None = None
    speculation_model: str = chats.MODEL

    def selects(self, group: str, name: str) -> bool:
        """Whether this row matches every pattern of `--only`."""
        return all(re.search(pattern, f"{group}, {name}", re.IGNORECASE) for pattern in self.only)


@dataclass(frozen=True)
class Figures:
    """One row's measurements. Smaller `values` are better, so each ratio is a peer's value over WarpNet's."""

    unit: str = ""
    values: dict[str, float] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)
    note: str = ""
    error: str = ""


@dataclass(frozen=True)
class Case:
    """One row of a table. Its functions must pickle, because they run in a worker process.

    Every case's `prepare` runs first, side by side with other processes, so it must time nothing; it fills caches
    that `measure` reads, but leaves large models to it, since they would not all fit. `measure` runs alone on the
    machine, for at most `limit_s` seconds. A part's cases share a process unless they name different ones.
    """

    group: str
    name: str
    measure: Callable[[], Figures]
    prepare: Callable[[], object]
    process: str = ""
    limit_s: float = 20


def compare(unit: str, values: Mapping[str, float], note: str = "", *, better_of: Sequence[str] = ()) -> Figures:
    """WarpNet's value against every other one; the peers in `better_of` count as one. NaN means "did not run"."""
    ran = {name: value for name, value in values.items() if not math.isnan(value)}
    peers = {name: value for name, value in ran.items() if name != WARPNET and name not in better_of}
    if better_of and all(name in ran for name in better_of):
        peers = {f"the better of {' and '.join(better_of)}": min(ran[name] for name in better_of), **peers}
    ratios = {name: value / ran[WARPNET] for name, value in peers.items()} if WARPNET in ran else {}
    error = "; ".join(f"{name} did not run" for name in values if name not in ran)
    return Figures(unit, ran, ratios, note, error)


def compare_flops(times: Mapping[str, float], flops: int) -> Figures:
    """`compare` for microseconds of arithmetic, noting WarpNet's rate."""
    return compare("µs", times, f"{flops / times[WARPNET] / 1e6:.3g} TFLOP/s")

"""What a launch may ask of each card other than Hopper, from the CUDA programming guide's table of limits."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from warpnet.backends.cuda import probe

OBJECTS = Path(__file__).parents[2] / "build" / "objects"
BUILT = OBJECTS.is_dir() and find_spec("warpnet._kernels") is not None
_MOST_THREADS, _MOST_BLOCKS = 1024, (2**31 - 1, 65535, 65535)


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of one block, static and dynamic together


CARDS = {
    "sm_80": Card(108, 163 << 10),  # A100
    "sm_86": Card(28, 99 << 10),  # RTX 3060
    "sm_89": Card(58, 99 << 10),  # L4
    "sm_120": Card(170, 99 << 10),  # RTX 5090
}
LEAST = min(CARDS.values(), key=lambda card: card.shared_bytes)


@cache
def static_bytes(source, kernel):
    """The most static shared memory, as ptxas told the build, of the file's functions of that name, or else of all."""
    path = Path(source).relative_to("csrc")
    (log,) = (OBJECTS / path.parent).glob(f"{path.stem}.*.log")
    functions, name = log.read_text().split("Compiling entry function")[1:], kernel.partition(".")[0]
    named = [each for each in functions if f"{len(name)}{name}" in each]
    return max(map(int, re.findall(r"(\d+) bytes smem", "".join(named or functions))), default=0)


def check(launches, card):
    """Each kernel's own launcher says what it would ask for."""
    for grid in probe.extension().grids_of(launches):
        assert not grid["source"].startswith("csrc/hopper") and grid["cluster"] == 1, grid
        assert 0 < grid["threads"] <= _MOST_THREADS, grid
        assert all(0 < count <= most for count, most in zip(grid["blocks"], _MOST_BLOCKS, strict=True)), grid
        assert grid["shared_bytes"] + static_bytes(grid["source"], grid["kernel"]) <= card.shared_bytes, grid

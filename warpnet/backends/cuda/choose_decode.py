"""Schedules the attention of csrc/decode/attention.cu, from capacities alone: lengths are divided on the device."""

from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.choose_project import shared_budget
from warpnet.backends.cuda.gemm_plans import ceil_div
from warpnet.backends.cuda.settings import Target
from warpnet.core.operands import Heads
from warpnet.core.paging import PAGE_TOKENS

GROUP = 8  # the most query heads that a block serves
_SLICE = 16  # keys that a warp takes at a time
_UNSPLIT_KEYS = 512  # up to here one block is quicker than several and their merger
_LONG_KEYS = 1024


class Decode(NamedTuple):
    """A problem: `sequences` sequences that have at most `pages` pages between them."""

    sequences: int
    pages: int
    heads: Heads
    window: int = 0

    @property
    def blocks(self) -> int:
        """The blocks of one split."""
        return self.sequences * self.heads.kv_count * ceil_div(self.heads.count // self.heads.kv_count, GROUP)


class DecodePlan(NamedTuple):
    """The head size of a kernel, and the schedule fields of its params."""

    size: int
    warps: int
    splits: int
    least_slices: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"decode_attention_{self.size}"

    @property
    def shared_bytes(self) -> int:
        """`Layout` in csrc/decode/attention.cu."""
        return (2 + GROUP + self.warps * 4 * _SLICE) * (2 * self.size + 16) + 16


def _shapes(problem: Decode, target: Target) -> list[DecodePlan]:
    """Unsplit plans, from the fewest warps that can rotate a block's heads to the most that fit."""
    heads = problem.heads
    size = 64 if heads.size <= 64 else 128
    fewest = max(ceil_div((2 + min(heads.count // heads.kv_count, GROUP)) * size, 8 * 32), 2)
    plans = (DecodePlan(size, warps, 1, 2 * warps) for warps in (2, 3, 4, 5, 6, 8, 12) if warps >= fewest)
    return [plan for plan in plans if plan.shared_bytes <= shared_budget(target)]


def decode_plans(problem: Decode, target: Target) -> list[DecodePlan]:
    """A spread of plans that give the right answer."""
    return [plan._replace(splits=splits) for plan in _shapes(problem, target) for splits in (1, 2, 4, 8, 16, 32)]


@lru_cache(maxsize=4096)
def choose_decode(problem: Decode, target: Target) -> DecodePlan:
    """The plan that should be fastest."""
    sms, shapes = target.multiprocessors, _shapes(problem, target)
    # Small blocks share an SM when there are many; otherwise one block must keep its SM's loads in flight.
    wanted = 4 if problem.blocks > sms else 8
    plan = min(shapes, key=lambda plan: abs(plan.warps - wanted))
    keys = min(problem.pages * PAGE_TOKENS, problem.window or 1 << 31)
    if keys <= _UNSPLIT_KEYS:
        return plan
    if problem.blocks <= sms // 2:
        return plan._replace(splits=min(sms // problem.blocks, ceil_div(keys, _SLICE * plan.least_slices), 32))
    # The card is full, but a history far longer than the rest would be left to finish alone. A split that no history
    # reaches still takes a moment, so they are kept for steps with pages enough for several long ones.
    uneven = keys > 2 * _LONG_KEYS and problem.pages * PAGE_TOKENS >= problem.sequences * _LONG_KEYS
    return plan._replace(splits=4, least_slices=_LONG_KEYS // _SLICE) if uneven else plan

"""Joins a workload's costs with its times and its device's ceilings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from warpnet.backends.cuda.backend import CudaBackend
from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.ops.cost import Cost
from warpnet.profiler.ceilings import ceilings
from warpnet.profiler.cpu import CpuTimer
from warpnet.profiler.cuda import CudaTimer
from warpnet.profiler.records import Ceilings, OpProfile, Pass
from warpnet.profiler.timing import Timer
from warpnet.profiler.workloads import EAGER, Workload

_TICK = 1e-9  # no time is taken for less, so that rates stay finite


def timer_of(backend: Backend) -> Timer:
    """The timer of `backend`'s device."""
    return CudaTimer(backend) if isinstance(backend, CudaBackend) else CpuTimer()


def measure(workload: Workload, calls: int) -> Pass:
    """Time a workload that stands for this many calls."""
    timer, live = timer_of(workload.backend), workload.live
    timing = timer.time(workload)
    counted = [
        cost._replace(dtype=timer.arithmetic(cost.dtype if cost.dtype in dtypes.FLOATS else "float32"))
        for cost in workload.costs(timing.nodes)
    ]
    limits = ceilings(workload.backend, timer, {cost.dtype for cost in counted})
    seconds = np.maximum(np.median(timing.each, axis=0), _TICK).tolist()
    ops = tuple(judge(*step, limits) for step in zip(counted, timing.kernels, seconds, strict=True))
    if workload.kind == EAGER:
        return Pass(EAGER, 1, None, None, None, None, limits, (replace(ops[0], count=calls),))
    sequences, tokens, longest = (
        (len(live.lengths), sum(live.lengths), max(live.contexts)) if live else (None, None, None)
    )
    whole = max(float(np.median(timing.whole)), _TICK)
    return Pass(workload.kind, calls, sequences, tokens, longest, whole, limits, ops)


def judge(cost: Cost, kernels: tuple[str, ...], seconds: float, limits: Ceilings) -> OpProfile:
    """An op is bound by whichever ceiling allows it the least speed."""
    floors = {
        "memory": cost.bytes / limits.bytes_per_second,
        "compute": cost.flops / limits.flops_per_second[cost.dtype],
    }
    least = max(floors.values())
    floors["launch"] = max(len(kernels), 1) * limits.launch_seconds
    bound = max(floors, key=floors.__getitem__)
    return OpProfile(cost.name, cost.shape, cost.dtype, kernels, 1, seconds, cost.flops, cost.bytes, bound, least)


def join_eager(passes: Sequence[Pass]) -> tuple[Pass, ...]:
    """The passes, with each device's eager ops as one."""
    joined: dict[int | str, Pass] = {}
    for index, new in enumerate(passes):
        key = new.ceilings.device if new.kind == EAGER else index
        if (old := joined.get(key)) is not None:
            flops = old.ceilings.flops_per_second | new.ceilings.flops_per_second
            new = replace(old, ceilings=replace(old.ceilings, flops_per_second=flops), ops=old.ops + new.ops)
        joined[key] = new
    return tuple(joined.values())

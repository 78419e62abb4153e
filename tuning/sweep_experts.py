"""Time a mixture of experts under each candidate plan: `python -m tuning.sweep_experts [SHAPE:FORMAT ...]`.

What is printed is the microseconds of one layer in a chain of several, whose rows choose their experts evenly.
"""

import argparse
import time
from collections.abc import Iterable, Iterator
from itertools import product
from unittest import mock

import numpy as np

from tuning.random_mixtures import MixtureSource
from tuning.variants import Variants
from warpnet.backends import get_backend
from warpnet.backends.cuda.compiler import lower
from warpnet.backends.cuda.ops import expert_plans
from warpnet.backends.cuda.ops.expert_plans import Mixing, MixingPlan, Schedule
from warpnet.backends.cuda.target import Target
from warpnet.core.operands import Norm
from warpnet.core.ops.experts import Experts, Router
from warpnet.core.program import record
from warpnet.core.tensor import Tensor
from warpnet.models.mixtures import MixtureSizes

SHAPES = {
    "qwen3": MixtureSizes(128, 8, 2048, 768),
    "gpt-oss": MixtureSizes(32, 4, 2880, 2880),
    "granite": MixtureSizes(32, 8, 1024, 512),
    "mixtral": MixtureSizes(8, 2, 4096, 14336),
}
ROWS = (1, 2, 8, 32, 64, 128, 256, 2048, 8192)
_SECONDS = 0.003  # for each timing, or two passes if they take longer


class Chain:
    """Layers of experts that each add to the same random rows, and so keep choosing evenly."""

    def __init__(self, source: MixtureSource, sizes: MixtureSizes, stacks: int = 2, layers: int = 8) -> None:
        count, active, width, inner = sizes
        self.source, self.width, random = source, width, np.random.default_rng(0)
        self.norm = Norm("rms", 1e-6, self._upload(np.full(width, 0.1), "bfloat16"))
        self.routers = [
            Router(self._upload(random.normal(0, 0.2, (count, width)), "bfloat16"), active) for _ in range(layers)
        ]
        shapes = (2 * count * inner, width), (count * width, inner)
        self.stacks = [[source.stack(*shape) for shape in shapes] for _ in range(stacks)]
        self.x = self._upload(random.standard_normal((max(ROWS), width), np.float32), "float32")

    def _upload(self, values: np.ndarray, dtype: str) -> Tensor:
        return self.source.backend.upload(values.astype(np.float32)).to(dtype=dtype)

    def time(self, rows: int, plan: MixingPlan | None = None) -> float:
        """Microseconds for each layer, with a plan in place of the usual one."""
        backend, choose = self.source.backend, expert_plans.choose_mixing
        layers = self.routers[: 8 if rows < 8 else 4 if rows < 1024 else 2]

        def forward(zero: Tensor) -> list[Tensor]:
            x = self.x.rows(0, rows) + zero * 0
            for index, router in enumerate(layers):
                up, down = self.stacks[index % len(self.stacks)]
                x = Experts(x, self.norm, router, up, down, "silu", residual=x).run()
            return [x]

        def chosen(problem: Mixing, target: Target) -> MixingPlan:
            self.problem, self.usual = problem, choose(problem, target)
            return plan or self.usual

        program = record(forward, backend, [((1,), "float32")])
        with mock.patch.object(expert_plans, "choose_mixing", chosen):
            groups = lower(program.nodes, program.inputs, backend.target, in_graph=True)
        launches = [launch for group in groups for launch in group]
        replay = Variants(self.source, program).graph(launches)

        def seconds(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                replay()
            backend.gpu.wait(backend.gpu.current_stream())
            return (time.perf_counter() - start) / count

        with backend.gpu.active():
            seconds(1)
            count = max(int(_SECONDS / 2 / seconds(1)), 2)
            return 1e6 * min(seconds(count), seconds(count)) / len(layers)


def gathered_plans(problem: Mixing, target: Target, usual: MixingPlan, second: bool) -> Iterator[MixingPlan]:
    """Other schedules for one projection."""
    widths = (problem.active,) if second and usual.tile_rows == 1 else (2, 4, 8)
    for schedule in map(Schedule._make, product(widths, (1, 2, 4, 8), (2, 3, 4, 6), (1, 2, 4))):
        pair = (usual.up, schedule) if second else (schedule, usual.down)
        yield expert_plans.gathered(problem, target, usual.tile_rows, *pair)


def race(chain: Chain, rows: int, plans: Iterable[MixingPlan], shown: int = 5) -> MixingPlan:
    """Print the fastest few, and return the first."""
    times = sorted((chain.time(rows, plan), plan) for plan in dict.fromkeys(plans))
    texts = (f"{p.kernel} {p.tile_rows} {tuple(p.up)} {tuple(p.down)}: {us:.1f}" for us, p in times[:shown])
    print("   ", "; ".join(texts), flush=True)
    return times[0][1]


def sweep(chain: Chain, rows: int, schedules: bool) -> None:
    """Each kind of kernel, and then the gathered one's schedules."""
    print(f"{rows} rows: {chain.time(rows):.1f}", flush=True)
    problem, target, best = chain.problem, chain.source.backend.target, chain.usual
    slow = ("simt", "gathered") if rows > 256 else ("simt",)
    race(chain, rows, (plan for plan in expert_plans.mixing_plans(problem, target) if plan.kernel not in slow))
    for second in (False, True) if schedules and best.kernel == "gathered" else ():
        best = race(chain, rows, gathered_plans(problem, target, best, second))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["qwen3:bfloat16", "qwen3:int4", "gpt-oss:mxfp4"])
    for case in parser.parse_args().cases:
        shape, form = case.split(":")
        print(case)
        chain = Chain(MixtureSource(get_backend("cuda"), form), SHAPES[shape])
        for rows in ROWS:
            sweep(chain, rows, schedules=True)


if __name__ == "__main__":
    main()

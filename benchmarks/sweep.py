"""Time every plausible plan of many problems: `python -m benchmarks.sweep KIND ... --output DIR`.

The timings are what `benchmarks.fit` fits the cost models to. The problems are drawn from the widths of common models
and ragged row counts, so that the models hold between the shapes that the benchmarks list.
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import warpnet as wn
from benchmarks import operands, shapes, timing
from benchmarks.operands import Operands
from warpnet.backends import get_backend
from warpnet.backends.cuda import choose_attention, choose_gemm, choose_rows, lower
from warpnet.backends.cuda.choose_attention import Attend
from warpnet.backends.cuda.choose_rows import Rows
from warpnet.backends.cuda.gemm_plans import Gemm, gemm_plans

CHAIN = 24  # launches in a graph, each with a weight of its own
_MODELS = ((384, 1536), (512, 2048), (576, 1536), (768, 3072), (896, 4864), (1024, 4096), (1280, 5120), (1536, 8960),
           (2048, 8192), (3072, 8192), (3584, 18944), (4096, 14336))  # fmt: skip
Timings = tuple[tuple[Any, ...], dict[Any, float]]


def _with(chooser: str, plan: Any, call: Callable[[], object]) -> Callable[[], object]:
    def run() -> None:
        usual = getattr(lower, chooser)
        setattr(lower, chooser, lambda *_: plan)  # mock.patch would cost more than the launch
        try:
            call()
        finally:
            setattr(lower, chooser, usual)

    return run


def _plausible(plans: list[Any], cost: Callable[[Any], float], slack: float) -> list[Any]:
    cheapest = min(map(cost, plans))
    return [plan for plan in plans if cost(plan) <= slack * cheapest]


def _gemm_plans(problem: Gemm, slack: float) -> list[Any]:
    target = get_backend("cuda").target
    plans = gemm_plans(problem, target)
    hopper = _plausible(
        [plan for plan in plans if plan.blocks], lambda plan: choose_gemm.cost(plan, problem, target), slack
    )
    hopper = sorted(hopper, key=lambda plan: choose_gemm.cost(plan, problem, target))[:40]
    return hopper + [plan for plan in plans if "gemv" in plan.family]


def _layers(draw: random.Random, count: int, most_rows: int, models: int = len(_MODELS)) -> Iterator[Gemm]:
    for _ in range(count):
        width, inner = draw.choice(_MODELS[:models])
        rows = round(math.exp(draw.uniform(math.log(4), math.log(most_rows))))
        n, k, kind = draw.choice([(3 * width, width, 0), (width, width, 1), (inner, width, 2), (width, inner, 1)])
        fused = draw.random() < 0.6
        yield Gemm(rows, n, k, "bfloat16", activated=fused and kind == 2, residual=fused and kind == 1)


def _linear(problem: Gemm) -> Callable[..., wn.Tensor]:
    def linear(x: wn.Tensor, weight: wn.Tensor, bias: wn.Tensor, residual: wn.Tensor | None = None) -> wn.Tensor:
        fused = problem.activated or problem.residual
        return wn.ops.linear(
            x, weight, bias if fused else None, activation="gelu" if problem.activated else None, residual=residual
        )

    return linear


def gemm(draw: random.Random, count: int) -> Iterator[Timings]:
    """Lone launches on cold operands, beside cuBLAS's plain product."""
    listed = [Gemm(*shape, "bfloat16") for shape in shapes.GEMM + shapes.OTHER_GEMM if shape.k % 8 == 0]
    listed += [Gemm(*shape, "bfloat16", activated=True) for shape in shapes.GEMM_GELU + shapes.OTHER_GEMM_GELU]
    for problem in [*listed, *_layers(draw, count, 16384)]:
        m, n, k = problem[:3]
        data = Operands((m, k), (n, k), (n,), *[(m, n)] * problem.residual, deviations={1: k**-0.5})
        plans = _gemm_plans(problem, 1.3 if m * n * k > 3e10 else 1.8)
        calls = {plan: _with("choose_gemm", plan, data.warpnet(_linear(problem))) for plan in plans}
        calls["peer"] = data.peer(lambda x, weight, *_: x @ weight.T)
        yield problem, timing.device_times(calls, rounds=2, repeats=2)


def chain(draw: random.Random, count: int) -> Iterator[Timings]:
    """Dependent launches in a graph, with x in L2, as in a model."""
    for problem in _layers(draw, count, 4096, models=7):
        m, n, k = (problem := problem._replace(in_graph=True))[:3]
        x, bias, residual, *weights = (
            wn.from_dlpack(torch.randn(shape, dtype=torch.bfloat16, device="cuda"))
            for shape in ((m, k), n, (m, n), *[(n, k)] * CHAIN)
        )
        linear, extra = _linear(problem), (bias, residual if problem.residual else None)

        def run(x: wn.Tensor) -> wn.Tensor:
            return [linear(x, weight, *extra) for weight in weights][-1]  # noqa: B023

        calls = {}
        for plan in _gemm_plans(problem, 1.7):
            graph = wn.graph(run)
            with mock.patch.object(lower, "choose_gemm", lambda *_, plan=plan: plan):
                graph(x)
            calls[plan] = lambda graph=graph, x=x: graph(x)
        yield problem, {plan: time / CHAIN for plan, time in timing.device_times(calls, rounds=2, repeats=1).items()}


def attention(draw: random.Random, count: int) -> Iterator[Timings]:
    drawn = []
    for _ in range(count):
        length, heads = round(math.exp(draw.uniform(math.log(12), math.log(3000)))), draw.choice([12, 16, 32])
        batch = max(round(math.exp(draw.uniform(math.log(64), math.log(20000))) / length), 1)
        drawn.append(
            shapes.Attention(
                batch, length, heads, heads, draw.choice([32, 32, 64, 64, 64, 96, 128]), draw.random() < 0.3
            )
        )
    for shape in (*shapes.ATTENTION, *shapes.OTHER_ATTENTION, *drawn):
        problem = Attend(shape.batch, shape.length, shape.length, shape.heads, shape.size, "bfloat16", shape.causal)
        data = Operands(
            *((shape.batch, shape.length, heads, shape.size) for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
        )
        call = data.warpnet(lambda q, k, v, causal=shape.causal: wn.ops.attention(q, k, v, causal=causal))
        tiles = choose_attention.attention_tiles(problem, get_backend("cuda").target)
        tiles = [tile for tile in tiles if "mma" in tile.family and tile.size in (shape.size,)]
        yield (
            problem,
            timing.device_times({tile: _with("choose_attention", tile, call) for tile in tiles}, rounds=2, repeats=2),
        )


def rows(draw: random.Random, count: int) -> Iterator[Timings]:
    widths = [128, 384, 768, 896, 1024, 2048, 3584, 4096, 8192, 32000, 50257, 128256, 151936]
    for width in widths + [draw.randrange(64, 9000) for _ in range(count)]:
        data = Operands((2**26 // width, width), (width,), (width,))
        for family, function in (("softmax", lambda x, *_: wn.ops.softmax(x)), ("norm", wn.ops.layer_norm)):
            problem = Rows(family, 2**26 // width, (width + (14 if width % 8 else 0)) // 8)
            plans = choose_rows.row_plans(problem, get_backend("cuda").target)
            calls = {plan: _with("choose_rows", plan, data.warpnet(function)) for plan in plans}
            calls["peer"] = data.peer(lambda x, *_: x.clone())
            yield problem, timing.device_times(calls, rounds=2, repeats=2)


KINDS = {"gemm": (gemm, 170), "chain": (chain, 80), "attention": (attention, 80), "rows": (rows, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--output", type=Path, default=Path("build/sweep"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    operands.start()
    for kind in options.kinds:
        sweep, count = KINDS[kind]
        with (options.output / f"{kind}.jsonl").open("a", buffering=1) as file:
            for problem, times in sweep(random.Random(options.seed), count):
                print(json.dumps({"problem": problem, "times": list(times.items())}), file=file)


if __name__ == "__main__":
    main()

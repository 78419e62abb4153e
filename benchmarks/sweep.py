"""Time every plausible plan of many problems: `python -m benchmarks.sweep KIND ... --output DIR`.

The timings are what `benchmarks.fit` fits the cost models to. The problems are drawn from the widths of common models
and ragged row counts, so that the models hold between the shapes that the benchmarks list.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import warpnet as wn
from benchmarks import operands, shapes, sweep_encoder, timing
from benchmarks.operands import Operands
from benchmarks.sweep_encoder import Shape, log_uniform
from warpnet.backends import get_backend
from warpnet.backends.cuda import choose_attention, choose_gemm, choose_rows, lower
from warpnet.backends.cuda.choose_attention import Attend
from warpnet.backends.cuda.choose_rows import Rows
from warpnet.backends.cuda.gemm_plans import Gemm, gemm_plans

_MOST_PLANS = 44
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


def _gemm_plans(problem: Gemm, slack: float) -> list[Any]:
    """The Hopper plans that the present model puts within `slack` of its best, and the matrix-vector kernels."""
    target = get_backend("cuda").target
    plans = gemm_plans(problem, target)
    costs = {plan: choose_gemm.cost(plan, problem, target) for plan in plans if plan.blocks}
    cheapest = sorted(costs, key=costs.__getitem__)[:_MOST_PLANS]
    return [plan for plan in cheapest if costs[plan] <= slack * costs[cheapest[0]]] + [
        plan for plan in plans if "gemv" in plan.family
    ]


def _attention_tiles(problem: Attend) -> list[Any]:
    tiles = choose_attention.attention_tiles(problem, get_backend("cuda").target)
    return [tile for tile in tiles if "mma" in tile.family and tile.size == problem.size]


def _layers(draw: random.Random, count: int) -> Iterator[Gemm]:
    for _ in range(count):
        width, inner = draw.choice(_MODELS)
        rows = log_uniform(draw, 4, 16384)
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
    for problem in [*listed, *_layers(draw, count)]:
        m, n, k = problem[:3]
        data = Operands((m, k), (n, k), (n,), *[(m, n)] * problem.residual, deviations={1: k**-0.5})
        plans = _gemm_plans(problem, 1.3 if m * n * k > 3e10 else 1.8)
        calls = {plan: _with("choose_gemm", plan, data.warpnet(_linear(problem))) for plan in plans}
        calls["peer"] = data.peer(lambda x, weight, *_: x @ weight.T)
        yield problem, timing.device_times(calls, rounds=2, repeats=2)


def encoder(draw: random.Random, count: int) -> Iterator[Timings]:
    """The launches of whole encoders."""

    def rivals(problem: Any) -> list[Any]:
        return _gemm_plans(problem, 1.6) if isinstance(problem, Gemm) else _attention_tiles(problem)

    drawn = [Shape(*model, *batch) for batch in shapes.ENCODER_BATCHES for model in ((384, 1536, 32), (768, 3072, 64))]
    drawn += [Shape(768, 3072, 64, images, 197, norm_first=True) for images in shapes.VIT_BATCHES]
    for _ in range(count):
        (width, inner), gated = draw.choice(_MODELS[:10]), draw.random() < 0.25
        tokens = log_uniform(draw, 10, 16384 if width <= 1024 else 2048)
        length = min(tokens, log_uniform(draw, 16, 512))
        drawn.append(Shape(width, inner, 64 if width > 384 else 32, tokens // length, length, gated, gated))
    for shape in drawn:
        yield from sweep_encoder.times(shape, rivals)


def attention(draw: random.Random, count: int) -> Iterator[Timings]:
    drawn = []
    for _ in range(count):
        length, heads = log_uniform(draw, 12, 3000), draw.choice([12, 16, 32])
        batch = max(round(log_uniform(draw, 64, 20000) / length), 1)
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
        calls = {tile: _with("choose_attention", tile, call) for tile in _attention_tiles(problem)}
        yield problem, timing.device_times(calls, rounds=2, repeats=2)


def rows(draw: random.Random, count: int) -> Iterator[Timings]:
    widths = [128, 384, 768, 896, 1024, 2048, 3584, 4096, 8192, 32000, 50257, 128256, 151936, 333, 1001, 4099]
    for width in widths + [draw.randrange(64, 9000) for _ in range(count)]:
        data = Operands((2**26 // width, width), (width,), (width,))
        for family, function in (("softmax", lambda x, *_: wn.ops.softmax(x)), ("norm", wn.ops.layer_norm)):
            problem = Rows(family, 2**26 // width, (width + (14 if width % 8 else 0)) // 8)
            plans = choose_rows.row_plans(problem, get_backend("cuda").target)
            calls = {plan: _with("choose_rows", plan, data.warpnet(function)) for plan in plans}
            calls["peer"] = data.peer(lambda x, *_: x.clone())
            yield problem, timing.device_times(calls, rounds=2, repeats=2)


KINDS = {"gemm": (gemm, 170), "encoder": (encoder, 50), "attention": (attention, 80), "rows": (rows, 3)}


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
                print(
                    json.dumps({"kind": type(problem).__name__, "problem": problem, "times": list(times.items())}),
                    file=file,
                )


if __name__ == "__main__":
    main()

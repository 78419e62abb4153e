"""Time every plausible plan of many problems: `python -m tuning.sweep KIND ... --output DIR`.

The timings are what `tuning.fit` fits the cost models to. The problems are drawn from the widths of common models
and ragged row counts, so that the models hold between the shapes that the benchmarks list.
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import warpnet as wn
from benchmarks.harness import operands, shapes, timing
from benchmarks.harness.operands import Operands
from tuning import sweep_encoder, sweep_gemm
from tuning.sweep_encoder import Shape, log_uniform
from warpnet.backends import get_backend
from warpnet.backends.cuda import lowering as lower
from warpnet.backends.cuda.ops import attention as choose_attention
from warpnet.backends.cuda.ops import rows as choose_rows
from warpnet.backends.cuda.ops.attention import Attend
from warpnet.backends.cuda.ops.linear import gemm_cost
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan, gemm_plans
from warpnet.backends.cuda.ops.rows import Rows

_FAVOURITES, _MOST_PLANS = 16, 30
_MOST_PRODUCTS = 10**11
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


def _gemm_plans(problem: Gemm) -> list[GemmPlan]:
    """The Hopper plans that the present model likes best, and its favourite of each kernel that comes near."""
    target = get_backend("cuda").target
    plans = [plan for plan in gemm_plans(problem, target) if plan.blocks]
    costs = gemm_cost.costs(plans, problem, target)
    slack = 1.2 if math.prod(problem[:3]) > 3e10 else 1.45
    near = [plans[index] for index in costs.argsort() if costs[index] <= slack * costs.min()]
    favourites = {plan.kernel: plan for plan in reversed(near)}
    return list(dict.fromkeys([*near[:_FAVOURITES], *reversed(favourites.values())]))[:_MOST_PLANS]


def _attention_tiles(problem: Attend) -> list[Any]:
    tiles = choose_attention.attention_tiles(problem, get_backend("cuda").target)
    return [tile for tile in tiles if "mma" in tile.family and tile.size == problem.size]


def layers(draw: random.Random, count: int) -> Iterator[Gemm]:
    """The linear layers of common and made-up models, on ragged row counts."""
    for _ in range(count):
        width, inner = draw.choice(_MODELS)
        if draw.random() < 0.3:  # models that nobody has listed
            width = 64 * log_uniform(draw, 4, 100)
            inner = 128 * round(width * draw.uniform(2.5, 5.5) / 128)
        joined = 3 * width if draw.random() < 0.7 else width + 256 * draw.randint(1, 8)
        n, k, kind = draw.choice([(joined, width, 0), (width, width, 1), (inner, width, 2), (width, inner, 1)])
        rows = log_uniform(draw, draw.choice([4, 100, 200]), min(20000, _MOST_PRODUCTS // (n * k)))
        fused, decoder = draw.random() < 0.4, draw.random() < 0.4
        activated, residual = fused and kind == 2, fused and kind == 1
        yield Gemm(rows, n, k, "bfloat16", 1, activated and decoder, activated, residual, wide=residual and decoder)


def gemm(draw: random.Random, count: int) -> Iterator[Timings]:
    """Lone launches on cold operands, beside cuBLAS's plain product."""
    listed = [shape for shape in shapes.GEMM + shapes.OTHER_GEMM if shape.k % 8 == 0]
    plain = [Gemm(*shape, "bfloat16", misaligned=shape.n % 8 > 0) for shape in listed]
    fused = [Gemm(*shape, "bfloat16", activated=True) for shape in shapes.GEMM_GELU + shapes.OTHER_GEMM_GELU]
    return sweep_gemm.times([*plain, *fused, *layers(draw, count)], _gemm_plans)


def encoder(draw: random.Random, count: int) -> Iterator[Timings]:
    """The launches of whole encoders. Some keep their norms' kernels, as a decoder does."""

    def rivals(problem: Any) -> list[Any]:
        return _gemm_plans(problem) if isinstance(problem, Gemm) else _attention_tiles(problem)

    drawn = [Shape(*model, *batch) for batch in shapes.ENCODER_BATCHES for model in ((384, 1536, 32), (768, 3072, 64))]
    drawn += [Shape(768, 3072, 64, images, 197, norm_first=True) for images in shapes.VIT_BATCHES]
    for _ in range(count):
        decoder = draw.random() < 0.4
        (width, inner), gated = draw.choice(_MODELS[2:] if decoder else _MODELS[:8]), decoder or draw.random() < 0.15
        tokens = log_uniform(draw, 10, 16384 if width <= 1024 else 2048)
        length = min(tokens, log_uniform(draw, 16, 512))
        drawn.append(
            Shape(width, inner, 64 if width > 384 else 32, tokens // length, length, gated, gated, not decoder)
        )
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


KINDS = {"gemm": (gemm, 5000), "encoder": (encoder, 250), "attention": (attention, 80), "rows": (rows, 3)}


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
                record = {"kind": type(problem).__name__, "problem": problem, "target": get_backend("cuda").target}
                print(json.dumps(record | {"times": list(times.items())}), file=file)


if __name__ == "__main__":
    main()

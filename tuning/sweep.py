"""Time every plausible plan of many problems: `python -m tuning.sweep KIND ... [--seconds N ...] [--output FOLDER]`.

`gemm` times GEMMs as lone launches, and `encoder` times them in the graphs of encoders and of decoders; `tuning.fit`
fits the cost model to both. Each kind starts with the shapes that the benchmarks list. It then draws others from the
widths of common models and from ragged row counts, until its time is up.
"""

import argparse
import json
import math
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import warpnet as wn
from benchmarks.harness import shapes
from tuning import sweep_blocks
from tuning.sweep_blocks import DecoderPass, EncoderPass
from tuning.sweep_gemm import LoneLaunches, Timings
from tuning.synthetic_network import SHAPES, RandomSource, Shape
from tuning.variants import choosing
from warpnet.backends import get_backend
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.ops.attention import Attend, attention_tiles
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm
from warpnet.backends.cuda.ops.rows import Rows, row_plans
from warpnet.core.operands import Heads

_TOGETHER = 16  # lone GEMMs; starting the profiler costs more than timing one
_MOST_PRODUCTS = 10**11
_MOST_FAILURES = 5  # in a row; after some faults the GPU does no more work
_MODELS = ((384, 1536), (512, 2048), (576, 1536), (768, 3072), (896, 4864), (1024, 4096), (1280, 5120), (1536, 8960),
           (2048, 8192), (3072, 8192), (3584, 18944), (4096, 14336))  # fmt: skip
_VOCABULARIES = (32000, 49152, 50257, 128256, 151936)
_ROW_WIDTHS = (128, 384, 768, 896, 1024, 2048, 3584, 4096, 8192, 32000, 50257, 128256, 151936, 333, 1001, 4099)
_ROW_ELEMENTS = 2**26
_DECODES, _PROMPTS = (
    (3, 4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512),
    (128, 1024, 2048, 4096, 8192),
)  # rows


class Job(NamedTuple):
    """The timings of a few problems. `group` is the heading under which `tuning.fit` reports them."""

    group: str
    run: Callable[[], Iterable[Timings]]


def _harness(name: str) -> Any:
    """A module that imports PyTorch, whose profiler does the timing."""
    return import_module(f"benchmarks.harness.{name}")


def _log_uniform(draw: random.Random, low: int, high: int) -> int:
    """A whole number between these, as likely in one doubling as in another."""
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def layers(draw: random.Random, count: int) -> Iterator[Gemm]:
    """The linear layers of common and made-up models, on ragged row counts."""
    for _ in range(count):
        width, inner = draw.choice(_MODELS)
        if draw.random() < 0.3:  # models that nobody has listed
            width = 64 * _log_uniform(draw, 4, 100)
            inner = 128 * round(width * draw.uniform(2.5, 5.5) / 128)
        joined = 3 * width if draw.random() < 0.7 else width + 256 * draw.randint(1, 8)
        n, k, role = draw.choice(
            [(joined, width, "qkv"), (width, width, "out"), (inner, width, "up"), (width, inner, "down")]
        )
        rows = _log_uniform(draw, draw.choice([4, 100, 200]), min(20000, _MOST_PRODUCTS // (n * k)))
        fused, decoder = draw.random() < 0.4, draw.random() < 0.4
        activated, residual = fused and role == "up", fused and role in ("out", "down")
        yield Gemm(rows, n, k, "bfloat16", 1, activated and decoder, activated, residual, fp32_out=residual and decoder)


def listed_gemms() -> list[Gemm]:
    """Those of the benchmarks, but for any whose operands must first be repacked."""
    plain = [shape for shape in shapes.GEMM + shapes.OTHER_GEMM if shape.k % 8 == 0]
    fused = [Gemm(*shape, "bfloat16", activated=True) for shape in shapes.GEMM_GELU + shapes.OTHER_GEMM_GELU]
    return [*(Gemm(*shape, "bfloat16", misaligned=shape.n % 8 > 0) for shape in plain), *fused]


def gemm(source: RandomSource, draw: random.Random) -> Iterator[Job]:
    """Lone launches on cold operands."""
    times = partial(LoneLaunches(source).times, timing=_harness("timing"))
    yield Job("alone, listed", partial(times, listed_gemms()))
    while True:
        yield Job("alone", partial(times, list(layers(draw, _TOGETHER))))


def listed_passes() -> Iterator[EncoderPass | DecoderPass]:
    """The benchmarks' encoders, then two Llamas from their shortest step to their longest."""
    for batch in shapes.ENCODER_BATCHES:
        yield from (EncoderPass(384, 1536, 32, *batch), EncoderPass(768, 3072, 64, *batch))
    for images in shapes.VIT_BATCHES:
        yield EncoderPass(768, 3072, 64, images, 197, norm_first=True)
    llamas = SHAPES["1b"], SHAPES["8b"]
    yield from (DecoderPass(shape, rows) for rows in _DECODES for shape in llamas)
    yield from (DecoderPass(shape, rows, True, with_head=rows > _DECODES[-1]) for rows in _PROMPTS for shape in llamas)


def drawn_pass(draw: random.Random) -> EncoderPass | DecoderPass:
    """An encoder or a decoder of a common width, on a ragged batch."""
    if draw.random() < 0.5:
        (width, inner), gated = draw.choice(_MODELS[:8]), draw.random() < 0.15
        tokens = _log_uniform(draw, 10, 16384 if width <= 1024 else 2048)
        length = min(tokens, _log_uniform(draw, 16, 512))
        return EncoderPass(width, inner, 64 if width > 384 else 32, tokens // length, length, gated, gated)
    (width, inner), rows = draw.choice(_MODELS[2:]), _log_uniform(draw, 3, 8192)
    size = 128 if width >= 3072 else 64
    count = width // size
    kv_count = draw.choice([each for each in range(1, count + 1) if count % each == 0 and count // each <= 8])
    shape = Shape(0, width, inner, Heads(count, kv_count, size), draw.choice(_VOCABULARIES))
    return DecoderPass(shape, rows, prompts=rows > _DECODES[-1], with_head=rows <= _DECODES[-1])


def encoder(source: RandomSource, draw: random.Random) -> Iterator[Job]:
    """The GEMMs in the graphs of encoders and of decoders."""

    def times(work: EncoderPass | DecoderPass) -> Iterator[Timings]:
        for variants in work.variants(source):
            yield from sweep_blocks.times(variants, _harness("timing"))

    names = {EncoderPass: "encoders", DecoderPass: "decoders"}
    for work in listed_passes():
        yield Job(f"{names[type(work)]}, listed", partial(times, work))
    while work := drawn_pass(draw):
        yield Job(names[type(work)], partial(times, work))


def _race(problem: Any, plans: Iterable[Any], call: Callable[[], object], **peers: Any) -> Iterator[Timings]:
    def run(plan: Any) -> None:
        with choosing(lambda *_: plan):
            call()

    calls = {plan: partial(run, plan) for plan in plans} | peers
    yield problem, _harness("timing").device_times(calls, rounds=2, repeats=2)


def attention(source: RandomSource, draw: random.Random) -> Iterator[Job]:
    """The tiles of flash attention."""

    def times(shape: shapes.Attention) -> Iterator[Timings]:
        problem = Attend(shape.batch, shape.length, shape.length, shape.heads, shape.size, "bfloat16", shape.causal)
        counts = shape.heads, shape.kv_heads, shape.kv_heads
        data = _harness("operands").Operands(*((shape.batch, shape.length, heads, shape.size) for heads in counts))
        tiles = attention_tiles(problem, source.backend.target)
        tiles = [tile for tile in tiles if "mma" in tile.family and tile.size == problem.size]
        return _race(problem, tiles, data.warpnet(partial(wn.ops.attention, causal=shape.causal)))

    yield from (Job("listed", partial(times, shape)) for shape in (*shapes.ATTENTION, *shapes.OTHER_ATTENTION))
    while True:
        length, heads = _log_uniform(draw, 12, 3000), draw.choice([12, 16, 32])
        batch = max(round(_log_uniform(draw, 64, 20000) / length), 1)
        size, causal = draw.choice([32, 32, 64, 64, 64, 96, 128]), draw.random() < 0.3
        yield Job("drawn", partial(times, shapes.Attention(batch, length, heads, heads, size, causal)))


def rows(source: RandomSource, draw: random.Random) -> Iterator[Job]:
    """The plans of softmax and of a norm, beside a copy."""

    def times(width: int) -> Iterator[Timings]:
        count = _ROW_ELEMENTS // width
        data = _harness("operands").Operands((count, width), (width,), (width,))
        for family, function in (("softmax", lambda x, *_: wn.ops.softmax(x)), ("norm", wn.ops.layer_norm)):
            problem = Rows(family, count, (width + (14 if width % 8 else 0)) // 8)
            plans = row_plans(problem, source.backend.target)
            yield from _race(problem, plans, data.warpnet(function), copy=data.peer(lambda x, *_: x.clone()))

    yield from (Job("listed", partial(times, width)) for width in _ROW_WIDTHS)
    while True:
        yield Job("drawn", partial(times, draw.randrange(64, 9000)))


KINDS = {"gemm": gemm, "encoder": encoder, "attention": attention, "rows": rows}


def _write(file: TextIO, record: dict[str, Any]) -> None:
    print(json.dumps(record, separators=(",", ":")), file=file, flush=True)


def run(jobs: Iterable[Job], seconds: float, file: TextIO) -> tuple[int, int]:
    """Write a line for each problem until the time is up. Returns the counts of problems and of jobs that failed."""
    deadline, problems, failures, in_a_row = time.monotonic() + seconds, 0, 0, 0
    for job in jobs:
        try:
            for problem, times in job.run():
                rounded = [[plan, float(f"{microseconds:.4g}")] for plan, microseconds in times.items()]
                _write(file, {"group": job.group, "problem": problem, "times": rounded})
                problems += 1
            in_a_row = 0
        except Exception:  # the other problems are still worth having
            print(f"{job.run.args} failed:\n{traceback.format_exc()}", file=sys.stderr)
            failures, in_a_row = failures + 1, in_a_row + 1
        if time.monotonic() >= deadline or in_a_row == _MOST_FAILURES:
            break
    return problems, failures


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument(
        "--seconds", type=float, nargs="+", default=[33], help="the time limit of each kind, or one for each in turn"
    )
    parser.add_argument("--output", type=Path, default=Path("build/sweep"), help="each kind appends to a file here")
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args(arguments)
    limits = options.seconds * len(options.kinds) if len(options.seconds) == 1 else options.seconds
    if len(limits) != len(options.kinds):
        parser.error("--seconds takes one number, or one for each kind")
    options.output.mkdir(parents=True, exist_ok=True)
    _harness("timing").start()
    source, all_failures = RandomSource(get_backend("cuda")), 0
    for kind, seconds in zip(options.kinds, limits, strict=True):
        with (options.output / f"{kind}.jsonl").open("a") as file:
            card, target = probe.gpus()[0]["name"], source.backend.target
            _write(file, {"kind": kind, "card": card, "target": target, "seed": options.seed})
            problems, failures = run(KINDS[kind](source, random.Random(options.seed)), seconds, file)
        print(f"{kind}: {problems} problems timed, {failures} jobs failed", flush=True)
        all_failures += failures
    return 1 if all_failures else 0


if __name__ == "__main__":
    sys.exit(main())

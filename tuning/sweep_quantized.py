"""Time a decoder's steps in bfloat16, int8 and int4: `python -m tuning.sweep_quantized [SHAPE]`.

Figures and plans print as `sweep_decode`'s do.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from tuning.sweep_decode import PROJECTIONS, PROMPT, SHORT, Step
from tuning.synthetic_network import SHAPES, RandomDecoder, RandomSource, Shape, entries, pages_of
from warpnet.backends import get_backend
from warpnet.backends.cuda.ops.linear.banded import quantized_plans
from warpnet.backends.cuda.ops.linear.tiled_gemm import TiledPlan, tiled_plans
from warpnet.formats import FORMATS

_BATCHES = (1, 16, 64, 256)
_OTHER_BATCHES = (2, 4, 8, 32, 128)


def sweep(shape: Shape, tune: bool, log: list[Any]) -> None:
    source = RandomSource(get_backend("cuda"))
    pages = max(pages_of(max(*_BATCHES, *_OTHER_BATCHES), SHORT), pages_of(1, PROMPT))
    baseline, to_tune, target = [], [], source.backend.target
    for form in ("bf16", "int8", "int4"):
        start = time.perf_counter()
        model = RandomDecoder(source, shape, pages, FORMATS.get(form))
        print(f"\n{form}: made in {time.perf_counter() - start:.2f} s")
        few = [Step(model, entries(n, SHORT), f"{form} {n} x {SHORT}", log) for n in (*_BATCHES, *_OTHER_BATCHES)]
        prefill = Step(model, entries(1, PROMPT, prompts=True), f"{form} 1 x {PROMPT} prefill", log)
        for step in few[: len(_BATCHES)]:
            step.report()
        times = [step.time() for step in (*few, prefill)]
        baseline = baseline or times
        for step, own, usual in zip((*few, prefill), times, baseline, strict=True):
            print(f"  {step.label}: {own:.0f} us, {usual / own:.2f}x bf16", flush=True)
        to_tune += few[: len(_BATCHES)] if tune and form in FORMATS else []
    for step in reversed(to_tune):
        print(f"\n{step.label}")
        for role in PROJECTIONS:
            problem, usual = step.usual[role]
            step.tune(role, (tiled_plans if isinstance(usual, TiledPlan) else quantized_plans)(problem, target))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="8b", choices=SHAPES)
    parser.add_argument("--no-tuning", action="store_true", help="time only the usual plans")
    parser.add_argument("--output", type=Path, default=Path("build/sweep/quantized.json"))
    options, log = parser.parse_args(arguments), []
    sweep(SHAPES[options.shape], not options.no_tuning, log)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(log))


if __name__ == "__main__":
    main()

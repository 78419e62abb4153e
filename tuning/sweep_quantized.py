"""Time a decoder's steps in bfloat16, int8 and int4: `python -m tuning.sweep_quantized [SHAPE]`.

Figures are as `sweep_decode`'s, and plans print as blocks, tile columns, chunk and stages.
"""

import argparse
import copy
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from warpnet.core.quantized import Quantize

from tuning.sweep_decode import PROMPT, SHORT, Step
from tuning.synthetic_network import SHAPES, RandomDecoder, Shape, entries
from warpnet.backends import get_backend
from warpnet.backends.cuda.ops.linear.quantized import packed_plans
from warpnet.core.operands import FORMATS, Quantized
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.tensor import Tensor

_LAYERS = ("qkv", "out", "up", "down")
_BATCHES = (1, 16)
_OTHER_BATCHES = (2, 4, 8, 32)


def quantized(plain: RandomDecoder, bits: int) -> RandomDecoder:
    """The same decoder and cache, with quantised matrices."""

    def matrix(weight: Tensor, bits: int = bits) -> Quantized:
        importance = plain.backend.upload(np.ones(weight.shape[1], np.float32)) if bits == 4 else None
        return Quantized(Quantize(weight, bits, importance).run(), weight.shape, bits, weight.dtype)

    def block(old: Any) -> Any:
        layers = {key: getattr(old, key) for key in _LAYERS}
        return replace(old, **{key: replace(layer, weight=matrix(layer.weight)) for key, layer in layers.items()})

    model, table, blocks = copy.copy(plain), matrix(plain.network.word_table, 8), map(block, plain.network.blocks)
    model.network = replace(plain.network, word_table=table, vocabulary_head=table, blocks=tuple(blocks))
    table.data.rows(0, 1).numpy()  # waits for the device
    return model


def sweep(shape: Shape, tune: bool, log: list[Any]) -> None:
    pages = max(max(_OTHER_BATCHES) * -(-SHORT // PAGE_TOKENS), -(-PROMPT // PAGE_TOKENS))
    plain = RandomDecoder(get_backend("cuda"), shape, pages)
    baseline, to_tune = [], []
    for form in ("bf16", *FORMATS):
        start = time.perf_counter()
        model = quantized(plain, FORMATS[form]) if form in FORMATS else plain
        print(f"\n{form}: made in {time.perf_counter() - start:.2f} s")
        few = [Step(model, entries(n, SHORT), f"{form} {n} x {SHORT}", log) for n in (*_BATCHES, *_OTHER_BATCHES)]
        prefill = Step(model, entries(1, PROMPT, PROMPT), f"{form} 1 x {PROMPT} prefill", log)
        for step in few[: len(_BATCHES)]:
            step.report()
        times = [step.time() for step in (*few, prefill)]
        baseline = baseline or times
        for step, own, usual in zip((*few, prefill), times, baseline, strict=True):
            print(f"  {step.label}: {own:.0f} us, {usual / own:.2f}x bf16", flush=True)
        to_tune += few[: len(_BATCHES)] if tune and form in FORMATS else []
    for step in reversed(to_tune):
        print(f"\n{step.label}")
        for role in (*_LAYERS, "head"):
            step.tune(role, packed_plans(step.usual[role][0], plain.backend.target))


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

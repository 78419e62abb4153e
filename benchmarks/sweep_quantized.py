"""Time a decoder's steps in bfloat16, int8 and int4: `python -m benchmarks.sweep_quantized [SHAPE]`.

Figures are as `sweep_decode`'s, and plans print as blocks, tile columns, chunk and stages. `--load` instead measures
`load(quantize="int4")` from random weights in host memory, with no tokenizer, so that it reads them twice.
"""

import argparse
import copy
import json
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import warpnet as wn
from benchmarks.random_decoder import SHAPES, RandomDecoder, Shape, entries
from benchmarks.sweep_decode import PROMPT, SHORT, Step
from warpnet.backends import get_backend
from warpnet.backends.cuda.choose_packed import packed_plans
from warpnet.core import dtypes
from warpnet.core.operands import FORMATS, Quantized
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.quantized import Quantize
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


def _checkpoint(shape: Shape) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and tensors of a Llama with an untied head. Its matrices all share one array."""
    layers, width, inner, heads, vocab, _ = shape
    noise = dtypes.convert(np.random.default_rng(0).standard_normal(1 << 20, np.float32) * width**-0.5, "bfloat16")
    noise, gain = np.resize(noise, max(vocab, inner) * width), dtypes.convert(np.ones(width), "bfloat16")
    sizes = {f"self_attn.{name}": (rows, width) for name, rows in zip("qkv", heads.widths, strict=True)}
    sizes |= {"self_attn.o": (width, heads.widths[0]), "mlp.down": (width, inner)}
    sizes |= dict.fromkeys(("mlp.gate", "mlp.up"), (inner, width))
    named = {f"layers.{index}.{name}_proj": size for index in range(layers) for name, size in sizes.items()}
    named |= dict.fromkeys(("embed_tokens", "lm_head"), (vocab, width))
    tensors = {name: noise[: rows * columns].reshape(rows, columns) for name, (rows, columns) in named.items()}
    norms = [f"layers.{index}.{name}_layernorm" for index in range(layers) for name in ("input", "post_attention")]
    config = {"model_type": "llama", "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    config |= {"num_attention_heads": heads.count, "num_key_value_heads": heads.kv_count, "vocab_size": vocab}
    tensors |= dict.fromkeys([*norms, "norm"], gain)
    return config | {"max_position_embeddings": 131072}, {f"{name}.weight": x for name, x in tensors.items()}


def _pooled_bytes() -> int:
    import cupy

    return cupy.get_default_memory_pool().free_bytes()


def load(shape: Shape) -> None:
    backend, (config, tensors), done = get_backend("cuda"), _checkpoint(shape), threading.Event()

    def free() -> int:
        """What lies unused in CuPy's pool is taken, as far as other programs can tell."""
        return backend.free_bytes() - _pooled_bytes()

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(free())

    seen, watcher = [free()], threading.Thread(target=watch, daemon=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        watcher.start()
        with mock.patch("warpnet.checkpoint.weights.map_weights", lambda path: (path, tensors)):
            start = time.perf_counter()
            model = wn.load(folder, "cuda", quantize="int4")
        print(f"loaded in {time.perf_counter() - start:.1f} s, holding {(seen[0] - free()) / 1e9:.2f} GB", flush=True)
        model.generate([token % 100 for token in range(PROMPT)], max_new_tokens=8, temperature=0)
        done.set()
        watcher.join()
    print(f"peak with {PROMPT} tokens of context: {(seen[0] - min(*seen, free())) / 1e9:.2f} GB, beside CUDA's own")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="8b", choices=SHAPES)
    parser.add_argument("--no-tuning", action="store_true", help="time only the usual plans")
    parser.add_argument("--load", action="store_true", help="measure the time and memory of loading instead")
    parser.add_argument("--output", type=Path, default=Path("build/sweep/quantized.json"))
    options, log = parser.parse_args(arguments), []
    if options.load:
        return load(SHAPES[options.shape])
    sweep(SHAPES[options.shape], not options.no_tuning, log)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(log))


if __name__ == "__main__":
    main()

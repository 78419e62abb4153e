"""Size and KL divergence from float32 of a quantised decoder: `python -m benchmarks.quantization_quality [MODEL]`.

The text is from the manual that ships with Python, none of which is used for calibration.
"""

import argparse
import math
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import warpnet as wn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOPICS = ("objects", "exceptions", "naming", "debugger", "formatstrings", "class", "import", "comparisons")
_CHARACTERS = 1200


def held_out() -> list[str]:
    """The start of some of the manual's topics, about 2,200 tokens in all."""
    return [" ".join(topics[name].split("\n", 2)[2].split())[:_CHARACTERS] for name in _TOPICS]


def log_probabilities(model: wn.Model, texts: Sequence[str]) -> list[np.ndarray]:
    """For each text, the distribution after each of its tokens."""
    results = []
    for text in texts:
        logits = model.forward(text).numpy()
        logits -= logits.max(1, keepdims=True)
        results.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
    return results


def divergence(exact: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> tuple[float, float]:
    """The mean over tokens of KL(exact ‖ found) in nats, and how often the two agree on the likeliest token."""
    pairs = list(zip(exact, found, strict=True))
    each = np.concatenate([(np.exp(p) * (p - q)).sum(1) for p, q in pairs])
    return float(each.mean()), float(np.concatenate([p.argmax(1) == q.argmax(1) for p, q in pairs]).mean())


def matrix_sizes(model: wn.Model, original: Path) -> tuple[float, int]:
    """Bits for each weight of the blocks' matrices, and the bytes of all matrices."""
    counts = _matrix_elements(original)
    if model.quantize:
        with tempfile.TemporaryDirectory() as scratch:
            model.save(Path(scratch) / "saved")
            sizes = _matrix_elements(Path(scratch) / "saved")  # a packed matrix's elements are bytes
    else:
        element_bytes = 4 if model.dtype == "float32" else 2
        sizes = {name: element_bytes * count for name, count in counts.items()}
    return 8 * _in_blocks(sizes) / _in_blocks(counts), sum(sizes.values())


def _matrix_elements(folder: Path) -> dict[str, int]:
    shapes = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return {name: math.prod(shape) for name, shape in shapes.items() if len(shape) == 2}


def _in_blocks(sizes: Mapping[str, int]) -> int:
    """The sum over the tensors that have a layer's number in their names."""
    return sum(size for name, size in sizes.items() if re.search(r"\.\d+\.", name))


def main() -> None:
    """Print a table with a row for each format."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization_quality", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    texts = held_out()
    exact = log_probabilities(wn.load(options.model, options.device, "float32"), texts)
    original = Path(options.model)
    if not original.is_dir():
        original = Path(hf_hub_download(options.model, "config.json")).parent
    print(
        f"{sum(map(len, exact)):,} tokens\n| Format | Bits per weight | MB | KL | Same top token | Load, s | Tokens/s |"
    )
    for form in (None, "int8", "fp8", "int4"):
        began = time.perf_counter()
        model = wn.load(options.model, options.device, quantize=form)
        seconds = time.perf_counter() - began
        bits, nbytes = matrix_sizes(model, original)
        kl, agreement = divergence(exact, log_probabilities(model, texts))
        reply = model.generate("Once", max_new_tokens=17, temperature=0, ignore_eos=True)
        speed = 16 / (reply.seconds - reply.first_token_seconds)
        figures = f"{bits:.2f} | {nbytes / 1e6:.0f} | {kl:.4f} | {agreement:.1%} | {seconds:.1f} | {speed:.1f}"
        print(f"| {form or model.dtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

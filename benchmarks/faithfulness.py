"""Size and KL divergence from float32 of a quantised decoder: `python -m benchmarks.faithfulness [MODEL]`.

The text is from the manual that ships with Python, none of which is used for calibration.
"""

import argparse
import math
import time
from collections.abc import Sequence
from pydoc_data.topics import topics

import numpy as np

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


def _sizes(model: wn.Model) -> tuple[float, int]:
    """Bits for each weight of the blocks' matrices, and the bytes of all matrices."""
    network = model._generator._network
    inner = [layer.weight for block in network.blocks for layer in (block.qkv, block.out, block.up, block.down)]
    tables, nbytes = {network.word_table, network.vocabulary_head}, sum(weight.nbytes for weight in inner)
    return 8 * nbytes / sum(math.prod(x.shape) for x in inner), nbytes + sum(table.nbytes for table in tables)


def main() -> None:
    """Print a table with a row for each format."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faithfulness", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--device", default="cpu")
    options, texts = parser.parse_args(), held_out()
    exact = log_probabilities(wn.load(options.model, options.device, "float32"), texts)
    print(
        f"{sum(map(len, exact)):,} tokens\n| Format | Bits per weight | MB | KL | Same top token | Load, s | Tokens/s |"
    )
    for form in (None, "int8", "int4"):
        began = time.perf_counter()
        model = wn.load(options.model, options.device, quantize=form)
        seconds, (bits, nbytes) = time.perf_counter() - began, _sizes(model)
        kl, agreement = divergence(exact, log_probabilities(model, texts))
        reply = model.generate("Once", max_new_tokens=17, temperature=0, ignore_eos=True)
        speed = 16 / (reply.seconds - reply.first_token_seconds)
        figures = f"{bits:.2f} | {nbytes / 1e6:.0f} | {kl:.4f} | {agreement:.1%} | {seconds:.1f} | {speed:.1f}"
        print(f"| {form or model.dtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

"""What an FP8 cache costs in accuracy: `python -m benchmarks.cache_quality [MODEL] [--device cuda]`.

It prints the KL divergence from float32, and whether a fact is still found in a long prompt.
"""

import argparse
from collections.abc import Sequence
from pydoc_data.topics import topics

import numpy as np

import warpnet as wn
from benchmarks.quantization_quality import MODEL, divergence, held_out, log_probabilities
from warpnet.backends import get_backend
from warpnet.core.operands import Sequences
from warpnet.core.paging import BlockTable, pages_for
from warpnet.engine.cache import CacheLayout, CacheTensors
from warpnet.models.layers import Forward

FACTS = (("vault", "48213"), ("garage", "90576"), ("attic", "31948"))


def cached_log_probabilities(model: wn.Model, texts: Sequence[str]) -> list[np.ndarray]:
    """As `log_probabilities`, but through an FP8 cache, which `forward` does not use."""
    network, upload = model._require_generator()._network, get_backend(model.device).upload
    layout, results = CacheLayout(network.states, fp8=True), []
    for ids in model.tokenize(list(texts)):
        pages = pages_for(len(ids))
        tokens, positions, *table = (
            upload(np.array(values, np.int32)) for values in (ids, range(len(ids)), [len(ids)], [0], range(pages))
        )
        pools = [upload(np.zeros((pages, *pool.page_shape), pool.dtype)) for pool in layout.pools]
        tables = [BlockTable(Sequences(1), *table)] * len(layout.windows)
        forward = Forward(Sequences(1), positions, layout.caches(CacheTensors(tokens, tokens, pools), tables))
        results.append(wn.ops.log_softmax(network.logits_of(network.stream(tokens, forward))).numpy())
    return results


def finds(model: wn.Model, place: str, code: str, distance: int) -> bool:
    """Whether the model recalls a code that it was told `distance` tokens before."""
    filler = model.tokenize(" ".join(" ".join(topics[name].split()) for name in ("compound", "types", "specialnames")))
    opening = f"The secret code of the {place} is"
    prompt = f"{opening} {code}. Remember it. {model.decode(filler[:distance])}\n\n{opening}"
    return code in model.generate(prompt, max_new_tokens=8, temperature=0).text


def main() -> None:
    """Print a row for the plain model, and for an FP8 cache with plain and with FP8 weights."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache_quality", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--distance", type=int, default=7000, help="the tokens after the fact")
    options, texts = parser.parse_args(), held_out()
    exact = log_probabilities(wn.load(options.model, options.device, "float32"), texts)
    print("| Weights | Cache | KL | Same top token | Facts found |")
    for form, cache_dtype in (None, None), (None, "fp8"), ("fp8", "fp8"):
        model = wn.load(options.model, options.device, "bfloat16", form, cache_dtype=cache_dtype)
        measure = cached_log_probabilities if cache_dtype else log_probabilities
        kl, agreement = divergence(exact, measure(model, texts))
        print(
            f"| {form or model.dtype} | {cache_dtype or model.dtype} | {kl:.4f} | {agreement:.1%} |",
            end=" ",
            flush=True,
        )
        found = [place for place, code in FACTS if finds(model, place, code, options.distance)]
        print(f"{', '.join(found) or 'none'} |", flush=True)


if __name__ == "__main__":
    main()

"""One library's first vector, from a fresh process. It prints the vector and when each stage ended, as JSON.

python -m benchmarks.trials.first_vector LIBRARY MODEL DEVICE
"""

import json
import os
import sys
import time


def main(library: str, model: str, device: str) -> None:
    """The monotonic clock is the same in every process."""
    if library == "WarpNet":
        import warpnet as wn

        imported = time.monotonic()
        embed = wn.load(model, device=device).embed
    else:
        from sentence_transformers import SentenceTransformer

        imported = time.monotonic()
        embed = SentenceTransformer(model, device=device).encode
    loaded = time.monotonic()
    vector = embed("How long does the first vector take?")
    ends = {"import": imported, "load": loaded, "first call": time.monotonic()}
    print(json.dumps({"ends": ends, "vector": vector.tolist()}), flush=True)
    os._exit(0)  # unloading PyTorch takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])

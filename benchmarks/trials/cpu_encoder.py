"""Times one library on the CPU, in a fresh process: the first vector, then many sentences.

    python -m benchmarks.trials.cpu_encoder LIBRARY MODEL BATCH_SIZE TEXTS.json VECTORS.npy

Imports count towards the time, so each library imports only what it needs, when it needs it.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Embed = Callable[[list[str]], Any]

ONNX_BATCH_SIZES = (1, 4, 8, 16, 32)  # ONNX Runtime races at the fastest of these
_WARM_UP_TEXTS = 32
_MAX_TOKENS = 256


def _warpnet(model: str, batch_size: int) -> Embed:
    import warpnet as wn

    return wn.load(model, device="cpu").embed  # it forms its own batches


def _sentence_transformers(model: str, batch_size: int) -> Embed:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(model, device="cpu")
    return lambda texts: peer.encode(texts, batch_size=batch_size, show_progress_bar=False)


def _onnx_runtime(folder: str, batch_size: int) -> Embed:
    import numpy as np
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str]) -> Any:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        lengths = np.array([len(row) for row in rows])
        order = np.argsort(-lengths)
        sums = []
        for start in range(0, len(rows), batch_size):
            chosen = order[start : start + batch_size]
            mask = np.arange(lengths[chosen[0]]) < lengths[chosen, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = [token for index in chosen for token in rows[index]]
            feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
            sums.append((mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


LIBRARIES = {"WarpNet": _warpnet, "sentence-transformers": _sentence_transformers, "ONNX Runtime": _onnx_runtime}


def main(library: str, model: str, batch_size: str, texts_path: str, vectors_path: str) -> None:
    """Save the vectors, and print the figures as JSON. The monotonic clock is the same in every process."""
    embed = LIBRARIES[library](model, int(batch_size))
    embed(["How long does the first vector take?"])
    first_vector_at = time.monotonic()
    with open(texts_path) as file:
        texts = json.load(file)
    embed(texts[:_WARM_UP_TEXTS])
    before = time.perf_counter()
    vectors = embed(texts)
    seconds = time.perf_counter() - before
    from benchmarks.harness.memory import peak_host_mb

    peak = peak_host_mb()
    import numpy as np

    np.save(vectors_path, vectors)
    print(json.dumps({"first_vector_at": first_vector_at, "seconds": seconds, "peak_mb": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])

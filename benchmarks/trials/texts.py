"""WarpNet's side of the `texts` part. Run as a program, it times itself under whichever tokenizers it finds."""

import json
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import tokenizers

import warpnet as wn
from benchmarks.harness import accuracy, corpus
from benchmarks.harness.cases import WARPNET
from benchmarks.harness.host_timing import host_times

MANY, ONE = "many", "one"
TURNS = {MANY: partial(host_times, rounds=3, turn_s=0.3), ONE: partial(host_times, rounds=6, turn_s=0.1)}


def checked_calls(texts: list[str], expected: np.ndarray) -> dict[str, Callable[[], object]]:
    """Warm calls that embed all the texts and a typical one, once their answers agree with `expected`."""
    model, index = wn.load(corpus.MODEL, device="cuda", dtype="float16"), corpus.typical(texts)
    calls = {MANY: partial(model.embed, texts, progress=False), ONE: partial(model.embed, texts[index])}
    for _ in range(2):
        accuracy.check(WARPNET, calls[MANY](), expected, accuracy.FLOAT16_MODEL)
        accuracy.check(WARPNET, calls[ONE](), expected[index], accuracy.FLOAT16_MODEL)
    return dict(calls)


def main(expected_path: str) -> None:
    """Print the milliseconds of each call, and the version of tokenizers, as JSON."""
    expected = np.load(expected_path)
    calls = checked_calls(corpus.texts(len(expected)), expected)
    times = {kind: TURNS[kind]({WARPNET: call})[WARPNET] for kind, call in calls.items()}
    print(json.dumps({"tokenizers": tokenizers.__version__, **times}))


if __name__ == "__main__":
    main(sys.argv[1])

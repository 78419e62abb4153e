"""How close GGUF files' token ids and logits are to llama.cpp's: `python -m benchmarks.gguf_agreement FILE...`.

It needs llama-cpp-python. Either program's kernels may round a quantised matrix's input, so each is also compared with
WarpNet on NumPy, which does not.
"""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pydoc_data.topics import topics

import numpy as np

import warpnet as wn
from benchmarks.quantization_quality import divergence, held_out, log_probabilities

_AWKWARD = "<|im_start|>user\nIt's 12,345.6 °C  in\tZürich, 東京 🦙!\r\n\n   x²=٣<|im_end|> "


def compare(path: str, texts: Sequence[str]) -> str:
    """A row of the table. Token ids are compared over all of Python's manual, and logits over `texts`."""
    peer = import_module("llama_cpp").Llama(path, n_ctx=1024, logits_all=True, verbose=False)
    model, manual = wn.load(path, "cpu"), [*topics.values(), _AWKWARD]
    same = sum(peer.tokenize(text.encode(), special=True) == model.tokenize(text) for text in manual)
    theirs = []
    for ids in model.tokenize(list(texts)):
        peer.reset()
        peer.eval(ids)
        theirs.append(wn.ops.log_softmax(wn.tensor(np.array(peer.scores[: len(ids)]), device="cpu")).numpy())
    ours = log_probabilities(model, texts)
    with wn.use_kernels("numpy"):
        exact = log_probabilities(wn.load(path, "cpu"), texts)
    kl, agreement = divergence(theirs, ours)
    rounding = " | ".join(f"{abs(divergence(exact, each)[0]):.5f}" for each in (ours, theirs))
    return f"| {path} | {same} of {len(manual)} | {kl:.5f} | {agreement:.1%} | {rounding} |"


def main() -> None:
    """Print a table with a row for each file."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_agreement", description=__doc__)
    parser.add_argument("files", nargs="+")
    files = parser.parse_args().files
    print("| File | Texts with the same ids | KL from llama.cpp | Same top token | From NumPy: WarpNet | llama.cpp |")
    for path in files:
        print(compare(path, held_out()[:2]), flush=True)


if __name__ == "__main__":
    main()

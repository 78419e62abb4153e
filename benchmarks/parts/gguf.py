"""The largest decoder as a GGUF file, against llama.cpp's figures from an earlier run on an H100 80GB HBM3.

Those are `llama-bench`'s, from llama-cpp-python 0.3.36 with flash attention, on random weights of the same shape. As in
the part `quantized`, one block's logits are held to NumPy's, and the timed replies to the model's own `forward`.
"""

from functools import cache, partial

import numpy as np

import warpnet as wn
from benchmarks.checkpoints import gguf_files
from benchmarks.harness import accuracy, shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.parts.quantized import one_block
from benchmarks.trials import decoder_launcher

_PEER = "llama.cpp on an H100 (stored)"
_PEER_TOKENS_A_SECOND = {"Q4_K_M": 286, "Q8_0": 236}
_ONE_BLOCK_ERROR = 0.01  # about twenty roundings to float16 lie before the logits
_BLOCK_TOKENS = 24


def cases(setup: Setup) -> list[Case]:
    """Each file is loaded and timed in a fresh process."""
    return [
        Case(
            f"GGUF {shapes.DECODERS[-1].name}, 1 sequence",
            mixture,
            partial(_speed, setup, mixture),
            partial(_prepare, setup, mixture),
            limit_s=decoder_launcher.LIMIT_S,
        )
        for mixture in gguf_files.TYPES
    ]


@cache
def _prepare(setup: Setup, mixture: str) -> None:
    block = one_block(shapes.DECODERS[-1])
    path, prompt = (
        gguf_files.checkpoint(setup.checkpoints, block, mixture),
        Prompts(block.vocabulary).one(_BLOCK_TOKENS),
    )
    found = wn.load(path, setup.device).forward(prompt).numpy()
    with wn.use_kernels("numpy"):  # the CPU's own kernels would round the activations to 8 bits
        expected = wn.load(path, "cpu").forward(prompt).numpy()
    if not (error := float(np.linalg.norm(found - expected) / np.linalg.norm(expected))) <= _ONE_BLOCK_ERROR:
        raise accuracy.WrongAnswerError(
            f"one block in {mixture} is off by {error:.3g}, and {_ONE_BLOCK_ERROR} is allowed"
        )
    decoder_launcher.prepare(setup, shapes.DECODERS[-1], mixture)


def _speed(setup: Setup, mixture: str) -> Figures:
    trial = decoder_launcher.trial(setup, shapes.DECODERS[-1], (shapes.ONE_SEQUENCE,), mixture)
    if error := (found := trial["workloads"][0]).get("error"):
        return Figures(error=error)
    accuracy.check_greedy(mixture, np.array(found["forward_shortfalls"]))
    note = (
        f"{1 / found['step_seconds']:,.0f} tokens/s; a file of {trial['weights_mb']:,.0f} MB loads in "
        f"{trial['load_seconds']:.1f} s, and takes {trial['gpu_mb']:,.0f} MB of the GPU"
    )
    times = {WARPNET: 1000 * found["step_seconds"], _PEER: 1000 / _PEER_TOKENS_A_SECOND[mixture]}
    return compare("ms a step", times, note)

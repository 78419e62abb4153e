"""The size of a real decoder in each weight format, and its KL divergence from float32.

NumPy's definitions run it, so only the weights are quantised and the figures do not depend on the processor.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import warpnet as wn
from benchmarks import quantization_quality as quality
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare

FORMS = ("bfloat16", "fp8", "int8", "int4")
_LIMIT_S = 600


def cases(setup: Setup) -> list[Case]:
    """Two rows for each format, which is loaded once."""
    return [
        Case(group, form, partial(measure, form), _folder, limit_s=_LIMIT_S)
        for form in FORMS
        for group, measure in (("Size of the matrices", _size), ("KL from float32", _divergence))
    ]


@cache
def _folder() -> Path:
    wn.load(quality.MODEL, "cpu")  # which downloads it
    return Path(hf_hub_download(quality.MODEL, "config.json")).parent


@cache
def _load(form: str) -> wn.Model:
    dtype, quantize = (form, None) if form == "bfloat16" else ("float32", form)
    return wn.load(quality.MODEL, "cpu", dtype, quantize)


@cache
def _exact() -> list[np.ndarray]:
    return quality.log_probabilities(wn.load(quality.MODEL, "cpu", "float32"), quality.held_out())


def _size(form: str) -> Figures:
    bits, nbytes = quality.matrix_sizes(_load(form), _folder())
    return compare("MB", {WARPNET: nbytes / 1e6}, f"{bits:.2f} bits a weight in the blocks")


def _divergence(form: str) -> Figures:
    with wn.use_kernels("numpy"):
        found = quality.log_probabilities(_load(form), quality.held_out())
    divergence, agreement = quality.divergence(_exact(), found)
    return compare("nats", {WARPNET: divergence}, f"{agreement:.1%} have the same top token")

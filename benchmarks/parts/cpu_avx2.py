"""The races of cpu_races.py, with AVX2 alone. ONNX Runtime cannot be held to that, so use a host without AVX-512."""

from benchmarks.harness.cases import Case, Setup
from benchmarks.parts.cpu_races import decoder_cases, encoder_cases

_DEVICE = "CPU with AVX2 alone"


def cases(setup: Setup) -> list[Case]:
    """The encoder's rows and, with `--llama-cpp-path`, the decoders'."""
    return encoder_cases(setup, {"avx2": _DEVICE}) + decoder_cases(setup, "avx2", _DEVICE)

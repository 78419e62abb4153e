"""The GGUF rows, and their random files."""

import gguf
import pytest

from benchmarks.checkpoints import gguf_files
from benchmarks.harness import shapes
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.parts import gguf as part
from tests.benchmarks.parts.test_quantized import LLAMA

SHALLOW = Decoder("shallow", {**LLAMA.config, "num_hidden_layers": 2})


@pytest.mark.parametrize(("mixture", "types"), [("Q4_K_M", {"F32", "Q4_K", "Q6_K"}), ("Q8_0", {"F32", "Q8_0"})])
def test_the_package_reads_centred_weights_of_the_usual_deviation(tmp_path, mixture, types):
    tensors = gguf.GGUFReader(gguf_files.checkpoint(tmp_path, SHALLOW, mixture)).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == types
    for values in (gguf.dequantize(it.data, it.tensor_type) / SHALLOW.deviation for it in tensors if it.data.ndim == 2):
        assert abs(values.mean()) < 0.05 and abs(values.std() - 1) < 0.05


def test_a_row_is_checked_and_compared_with_llama_cpp(setup, monkeypatch):
    monkeypatch.setattr(shapes, "DECODERS", (SHALLOW,))
    monkeypatch.setattr(shapes, "ONE_SEQUENCE", Workload(1, 20, 5, 1, 1))
    case = part.cases(setup)[0]
    case.prepare()
    figures = case.measure()
    assert figures.ratios["llama.cpp on an H100 (stored)"] > 0 and not figures.error

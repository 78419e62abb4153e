"""The quantised rows, and proof that their checks fail a wrong kernel.

A kernel that misreads right weights computes what a right kernel would from wrong ones, so faults are planted there.
"""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import accuracy, shapes
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.parts import quantized

WIDTH = 256
SIZES = {"num_hidden_layers": 4, "hidden_size": WIDTH, "intermediate_size": 512, "num_attention_heads": 4}
# Its matrices have the same gain as the 8B model's, so it amplifies rounding as much.
LLAMA = Decoder("llama", {**shapes.TINY_LLAMA.config, **SIZES, "initializer_range": 0.02 * (4096 / WIDTH) ** 0.5})
COLUMNS = np.arange(512)

FAULTS = {
    "swapped nibbles": lambda weight: weight[:, COLUMNS[: weight.shape[1]] ^ 1],
    "the last tile of columns left out": lambda weight: weight * (COLUMNS[: weight.shape[1]] < weight.shape[1] - 64),
    "a zero point off by one": lambda weight: weight + np.ptp(weight, axis=1, keepdims=True) / 15,
    "one band of rows read twice": lambda weight: np.concatenate([weight[:-16], weight[-32:-16]]),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


def load(root, shape, form=None):
    return wn.load(decoders.checkpoint(root, shape), "cpu", quantize=form)


def with_fault(root, shape, fault, folder):
    shutil.copytree(decoders.checkpoint(root, shape), folder)
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.astype(np.float32) for name, tensor in load_file(path).items()}
        for name in filter(lambda name: "_proj" in name, tensors):
            tensors[name] = np.ascontiguousarray(FAULTS[fault](tensors[name]))
        save_file(tensors, path)
    return folder


def check_reply(decoding, forward):
    reply = decoding.generate(Prompts(LLAMA.vocabulary).one(32), max_new_tokens=48)
    accuracy.check_greedy("int4", accuracy.forward_shortfalls(forward, reply.prompt_ids, reply.token_ids))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_decode_kernel_fails_the_check_against_forward(root, tmp_path, fault):
    sound = load(root, LLAMA)
    check_reply(sound, sound)
    with pytest.raises(accuracy.WrongAnswerError, match="below the best"):
        check_reply(wn.load(with_fault(root, LLAMA, fault, tmp_path / "faulty"), "cpu"), sound)


@pytest.mark.parametrize("form", quantized.ONE_BLOCK_ERROR)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_forward_shares_fails_the_check_of_one_block(root, tmp_path, fault, form):
    block = quantized.one_block(LLAMA)
    faulty = wn.load(with_fault(root, block, fault, tmp_path / "faulty"), "cpu", quantize=form)
    with pytest.raises(accuracy.WrongAnswerError, match=f"one block in {form}"):
        quantized.check_block(form, faulty, load(root, block), block.vocabulary)


def test_sound_formats_pass_both_checks_and_are_compared_with_bfloat16(setup, monkeypatch):
    monkeypatch.setattr(shapes, "DECODERS", (Decoder("shallow", {**LLAMA.config, "num_hidden_layers": 2}),))
    monkeypatch.setattr(shapes, "QUANTIZED_WORKLOADS", (Workload(3, 70, 5, 1, 2), Workload(1, 130, 1, 1, 2)))
    cases = quantized.cases(setup)
    for case in cases:
        case.prepare()
    rows = [case.measure() for case in cases[:6]]  # the rest are memory, which other processes disturb on a CPU
    assert [figures.unit for figures in rows[::2]] == ["ms a step", "ms", "s"]
    assert all(figures.ratios["bfloat16"] > 0 and not figures.error for figures in rows)

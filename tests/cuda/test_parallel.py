"""Tensor parallelism on one GPU: two ranks that take turns, and NCCL inside captured graphs with a single member.

With two GPUs, one more test splits a model between them. Each runs in a process of its own, under a time limit.
"""

import faulthandler
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.parallel.checkpoints import DATA, GREEDY, IDS, widened
from warpnet.backends import parallel
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.runtime import link, linked_steps, nccl
from warpnet.engine.forecast import Forecast

pytestmark = pytest.mark.gpu

SECONDS = 40
TWICE = ["cuda:0", "cuda:0"]


def compare(label, split, whole, tolerance):
    """Logits, scores, and the steps of a batch, whose own tokens the whole model then scores."""
    expected = whole.forward(IDS[:70]).numpy()
    scale, prompts = np.abs(expected).max(), [IDS[:70], IDS[5:8], IDS[9:40]]
    errors = {"forward": np.abs(split.forward(IDS[:70]).numpy() - expected).max() / scale}
    for name, some in ("alone", prompts[:1]), ("batch", prompts):
        replies = split.generate_batch(some, max_new_tokens=5, logprobs=0, **GREEDY)
        scores = whole.score(some, [reply.token_ids for reply in replies])
        errors[name] = np.abs(scores - [sum(reply.logprobs) for reply in replies]).max() / (5 * scale)
    good = all(error < tolerance for error in errors.values())
    print("ok" if good else "WRONG", label, split, *(f"{name} {error:.1e}" for name, error in errors.items()))
    return good


def llama(folder):
    """Its projections are scaled as a trained model's are, so that rounding errors do not grow from layer to layer."""
    path = widened("llama", folder, hidden_size=512, intermediate_size=1024) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        values = tensors[name].astype(np.float32)
        tensors[name] = (0.6 * values / (values.std() * values.shape[1] ** 0.5)).astype(np.float16)
    save_file(tensors, path)
    return path.parent


def dense(folder, devices=TWICE):
    folder = llama(folder)
    for dtype, quantize, tolerance in (
        ("float32", None, 1e-4),
        ("float16", None, 0.01),
        ("float16", "int8", 0.01),
        ("float16", "fp8", 0.1),  # a rank rounds its own part of a row of activations
    ):
        yield compare("llama", *(wn.load(folder, each, dtype, quantize) for each in (devices, "cuda:0")), tolerance)
    wn.load(folder, "cuda:0", "float16", "int4").save(folder / "saved")
    yield compare("int4", *(wn.load(folder / "saved", each, "float16") for each in (devices, "cuda:0")), 0.01)


def others(folder):
    """In float32, so that rounding cannot change which experts are chosen; and in 16 bits, for the fast kernels."""
    moe = widened("qwen3-moe", folder, moe_intermediate_size=192, num_experts_per_tok=4, num_local_experts=4)
    for path, dtype, tolerance in (
        (moe, "float16", 0.01),
        (widened("qwen3.5-moe", folder), "float32", 1e-3),
        (DATA / "mixtures" / "gpt-oss-mxfp4", "float32", 1e-3),
        (DATA / "quantized" / "gptq-act-order", "float16", 0.01),
        (DATA / "gguf" / "mixed.gguf", "float16", 0.01),
    ):
        yield compare(path.name, *(wn.load(path, each, dtype) for each in (TWICE, "cuda:0")), tolerance)


def captured(folder):
    """NCCL's sum over one member is a copy, which can be captured only once the arena has its memory."""
    start = linked_steps.LinkedStepRunner.__init__

    def with_memory(runner, shared):
        start(runner, shared)
        runner.members[0].arena.commit(1 << 30)

    linked_steps.LinkedStepRunner.__init__ = with_memory
    parallel.join = lambda ranks: parallel.ParallelBackend(ranks, link.link_of(ranks[:1]))
    print("NCCL is", nccl.library())
    folder = llama(folder)
    for dtype, tolerance in ("float16", 0.01), ("float32", 1e-4):
        split, whole = (wn.load(folder, each, dtype, speculate="ngram") for each in (TWICE, "cuda:0"))
        yield compare("captured", split, whole, tolerance)
    masked = {"min_new_tokens": 8, "logit_bias": {1: 5}}  # the end token has a bias, so only a mask can ban it
    replies = [model.generate(IDS[:9] * 3, max_new_tokens=9, temperature=0, **masked) for model in (split, whole)]
    print("with masks", *(reply.token_ids for reply in replies))
    yield replies[0].token_ids == replies[1].token_ids

    gpu = probe.open_device(0).gpu

    def fail(work):
        raise wn.DeviceError("cuda:0 failed: as a test")

    gpu.has_ended = fail
    with pytest.raises(wn.DeviceError, match="as a test"):
        split.generate(IDS[:9], max_new_tokens=3)
    del gpu.has_ended
    yield compare("after an abort", wn.load(folder, TWICE, "float32"), whole, 1e-4)


def two_gpus(folder):
    return dense(folder, ["cuda:0", "cuda:1"])


@pytest.mark.parametrize("part", ["dense", "others", "captured", "two_gpus"])
def test_a_split_model_matches_the_whole_one(part, tmp_path):
    if part == "two_gpus" and len(probe.gpus()) < 2:
        pytest.skip("needs two GPUs")
    if part in ("captured", "two_gpus"):
        try:
            nccl.library()
        except wn.DeviceError as error:
            pytest.skip(str(error))
    command, variables = [sys.executable, "-um", __name__, part, tmp_path], os.environ | {"NCCL_DEBUG": "WARN"}
    assert subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, timeout=SECONDS + 10).returncode == 0


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    if sys.argv[1] in ("dense", "others"):  # to save time; the other parts also compile while steps run
        Forecast.standby = Forecast.lone = Forecast.after = lambda *_: []
    sys.exit(not all(list(globals()[sys.argv[1]](Path(sys.argv[2])))))

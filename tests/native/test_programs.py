"""Which kernels run, in how many calls, and what is left to NumPy."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn
from tests.ops.inputs import Inputs
from tests.ops.quantized_cases import random_matrix
from warpnet.backends.native import library
from warpnet.backends.native.lowering import has_kernel
from warpnet.cli import main
from warpnet.core import ops
from warpnet.formats.int8 import Int8

ROOT = Path(__file__).parents[2]
X, W = (wn.tensor(np.random.default_rng(0).normal(size=(rows, 40)), device="cpu") for rows in (7, 40))


def network(x):
    hidden = wn.ops.linear(wn.ops.linear(x, W, activation="tanh"), W, residual=x)
    return wn.ops.linear(wn.ops.softmax(hidden).rows(2, 6), W), hidden


@pytest.fixture
def runs(monkeypatch):
    """The number of kernels in each call of the compiled module."""
    counts, run = [], library.extension().Program.run
    monkeypatch.setattr(
        library.extension().Program, "run", lambda self, *given: counts.append(given[1] - given[0]) or run(self, *given)
    )
    return counts


def test_a_graph_runs_neighbouring_kernels_in_one_call_and_follows_the_choice(variant, runs):
    graph = wn.graph(network)
    found = graph(X)
    assert runs == [2, 1]
    with wn.use_kernels("numpy"):
        expected = graph(X)
    assert runs == [2, 1]
    for ours, eager, defined in zip(found, network(X), expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), eager.numpy())
        np.testing.assert_allclose(ours.numpy(), defined.numpy(), atol=1e-4)


def test_a_long_pass_takes_several_calls_so_that_ctrl_c_is_seen(variant, runs):
    def chain(x):
        for _ in range(5):
            x = wn.ops.linear(x, W, activation="tanh")
        return x

    x = wn.tensor(np.tile(X.numpy(), (8000, 1)), device="cpu")
    found = wn.graph(chain)(x).numpy()
    assert runs == [2, 2, 1]
    np.testing.assert_array_equal(found, chain(x).numpy())


def test_a_decoders_step_is_one_call(variant, runs):
    model = wn.load(ROOT / "tests/data/tiny/decoders/llama", "cpu")
    found = model.generate([2, 5, 3], max_new_tokens=3, temperature=0).token_ids
    assert len(runs) == len(found) == 3
    with wn.use_kernels("numpy"):
        assert model.generate([2, 5, 3], max_new_tokens=3, temperature=0).token_ids == found
    assert len(runs) == 3


@pytest.mark.parametrize("name", ["llama", "gpt2", "granite-moe", "gpt-oss", "gemma3", "qwen3.5-moe"])
def test_nothing_of_a_step_is_left_to_numpy(variant, name):
    model = wn.load(ROOT / "tests/data/tiny/decoders" / name, "cpu")
    with wn.profile() as report:
        model.generate([2, 5, 3], max_new_tokens=2, temperature=0.8, top_p=0.9)
    assert {op.kernels for part in report.passes for op in part.ops} == {(variant,)}


def test_the_profile_says_which_kernels_ran(variant):
    with wn.profile() as report:
        wn.graph(network)(X)
    assert [op.kernels for op in report.passes[0].ops] == [(variant,), (variant,), ("numpy",), (variant,)]


def test_a_format_without_a_kernel_runs_in_numpy(variant):
    values, matrix = random_matrix(Inputs("cpu", "float32"), 20, 40, 8)
    op = ops.Linear(X, dataclasses.replace(matrix, format=type("Other", (Int8,), {"name": "other"})()))
    assert not has_kernel(op, op.check())
    np.testing.assert_allclose(op.run().numpy(), X.numpy() @ values.T, atol=1e-5)


def test_an_index_out_of_bounds_is_refused_before_it_is_read(variant):
    with pytest.raises(IndexError, match="row 7 is out of bounds for size 7"):
        ops.Gather(X, wn.tensor([0, 7], "int32", "cpu")).run()


def test_an_instruction_set_that_cannot_run_is_refused():
    absent = next(name for name in ("neon", "avx2") if name not in library.variants())
    with wn.use_kernels(absent), pytest.raises(wn.DeviceError, match=f"cannot run '{absent}'.*'numpy'"):
        wn.ops.linear(X, W)


def test_without_the_module_numpy_runs_and_info_says_why(monkeypatch, capsys):
    monkeypatch.setattr(library, "extension", lambda: None)
    np.testing.assert_allclose(wn.ops.linear(X, W).numpy(), X.numpy() @ W.numpy().T, atol=1e-5)
    assert main(["info", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert "the native kernels were not built" in report and "cpu (NumPy kernels)" in report


@pytest.mark.parametrize(("strict", "status"), [("0", 0), ("1", 1)])
def test_only_a_strict_build_needs_a_compiler(tmp_path, strict, status):
    settings = {"CXX": "no-such-compiler", "WARPNET_CUDA_ARCHS": "none", "WARPNET_STRICT_BUILD": strict}
    command = [sys.executable, "setup.py", "--quiet", "build_ext", f"--build-lib={tmp_path}"]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert ended.returncode == status and "no-such-compiler was not found" in ended.stderr
    assert ("will run on NumPy" in ended.stderr) == (status == 0)

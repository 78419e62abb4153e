"""The pool of threads: how many there are, and that they change nothing but the time."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.ops.inputs import Inputs
from tests.ops.quantized_cases import random_matrix
from warpnet.backends import cgroups
from warpnet.backends.native import library
from warpnet.backends.numpy import memory
from warpnet.core import ops
from warpnet.core.operands import Heads, Norm, Scores, Sequences


@pytest.fixture(scope="module")
def compute():
    """Gives the bytes of layers that are large enough to be shared out, on one row and on many."""
    make = Inputs("cpu", "float32")
    weights = [make.tensor(make.normal(768, 256) / 16), *(random_matrix(make, 768, 256, bits)[1] for bits in (4, 8))]
    x = make.tensor(make.normal(101, 256))

    def layer(rows, weight):
        qkv = ops.Linear(x.rows(0, rows), weight, pre_norm=Norm("rms", 1e-5)).run()
        mixed = ops.Attention((qkv,), Heads(4, 4, 64), Sequences(1), Scores(causal=True)).run()
        return ops.Normalize(mixed, Norm("layer", 1e-5)).run().numpy()

    return lambda: np.concatenate([layer(rows, weight) for rows in (1, 101) for weight in weights]).tobytes()


@pytest.fixture
def use_threads(monkeypatch):
    return lambda count: monkeypatch.setattr(library, "threads", lambda: count)


@pytest.mark.parametrize("gated", [False, True])
def test_sharing_out_rows_and_sharing_out_outputs_give_the_same_bits(variant, use_threads, gated):
    make = Inputs("cpu", "float32")
    rounding = [replace(random_matrix(make, 352, 192, bits)[1], input_bits=8) for bits in (4, 8)]
    for weight in make.tensor(make.normal(352, 192)), *rounding:
        for rows in 1, 18, 6 * 96 + 2:
            op, found = ops.Linear(make.tensor(make.normal(rows, 192)), weight, gated=gated), set()
            for count in (1, 2, 7):
                use_threads(count)
                found.add(op.run().numpy().tobytes())
            assert len(found) == 1


def test_results_depend_on_neither_threads_nor_callers(variant, compute, use_threads):
    use_threads(1)
    expected = compute()
    for count in (2, 3, 7):
        use_threads(count)
        assert compute() == expected
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(copy_context().run, compute) for _ in range(8)]
        assert all(call.result() == expected for call in calls)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own_which_sleep_when_idle(variant, compute, use_threads):
    use_threads(3)
    expected = compute()
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(30)
            same, threads = compute() == expected, len(list(Path("/proc/self/task").iterdir()))
            started = time.process_time()
            time.sleep(0.2)
            status = 2 if not same else 3 if threads != 3 else 4 if time.process_time() - started > 0.05 else 0
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize(
    ("settings", "quota", "expected"),
    [
        ({}, None, 6),
        ({}, "max 100000", 6),
        ({}, "250000 100000", 3),
        ({"OMP_NUM_THREADS": "2,1"}, "250000 100000", 2),
        ({"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "4"}, None, 4),
        ({"OMP_NUM_THREADS": "64", "OPENBLAS_NUM_THREADS": "0"}, None, 6),
    ],
)
@pytest.mark.parametrize("group", ["", "system.slice", "system.slice/app.service"])
def test_threads_follow_affinity_the_quota_and_the_environment(monkeypatch, tmp_path, group, settings, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(os, "environ", settings)
    join_cgroup(monkeypatch, tmp_path)
    if quota:
        (tmp_path / group / "cpu.max").write_text(quota)
    found = library.threads.__wrapped__()
    monkeypatch.undo()
    assert found == expected


def test_free_memory_is_within_the_limit_of_a_nested_cgroup(monkeypatch, tmp_path):
    join_cgroup(monkeypatch, tmp_path)
    (tmp_path / "system.slice/app.service/memory.max").write_text("max\n")
    (tmp_path / "system.slice/memory.max").write_text("5000\n")
    (tmp_path / "system.slice/memory.stat").write_text("anon 2000\nfile 700\n")
    assert memory.free_memory() == 3000


def join_cgroup(monkeypatch, root):
    (root / "system.slice/app.service").mkdir(parents=True)
    (root / "membership").write_text("1:cpu:/other\n0::/system.slice/app.service\n")
    monkeypatch.setattr(cgroups, "ROOT", root)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", root / "membership")

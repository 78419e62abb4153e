"""What a profile sees, and that it changes nothing."""

import gc
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn
from tests.models.tiny import FOLDER
from warpnet.backends.numpy import definitions as maths
from warpnet.core.ops.cost import Cost
from warpnet.core.tap import OPEN
from warpnet.profiler import Ceilings
from warpnet.profiler.measure import judge
from warpnet.tasks.encode import threads

X = wn.tensor(np.ones((4, 8), np.float32), device="cpu")
SAMPLED = {"max_new_tokens": 9, "temperature": 1, "seed": 3, "repetition_penalty": 1.3, "ignore_eos": True}


def test_results_and_the_cache_keep_their_bits():
    plain, model = (wn.load(FOLDER / "decoders/llama", "cpu") for _ in range(2))
    prompts = [list(range(2, 42)) * 2, [7, 8]]
    expected = [reply.token_ids for reply in plain.generate_batch(prompts, **SAMPLED)]
    with wn.profile() as report:
        found = [reply.token_ids for reply in model.generate_batch(prompts, **SAMPLED)]
        vector, cache = model.embed([3, 4]), model._generator._engine._cache.tensors
        pages = model._generator._engine._cache.pagers[0].total

        def state():
            tensors = cache.pools[0].rows(0, pages), cache.tokens, cache.rejected
            return [tensor.numpy().tobytes() for tensor in tensors], model._generator.counters()

        before = state()
    assert found == expected and np.array_equal(vector, plain.embed([3, 4]))
    assert state() == before
    assert [(part.kind, part.calls) for part in report.passes] == [
        ("prefill step", 1),
        ("decode step", 8),
        ("forward pass", 1),
    ]


def test_a_step_is_seen_when_another_callers_request_leads_it():
    model = wn.load(FOLDER / "decoders/llama", "cpu")
    generator, done = model._generator, threading.Semaphore(0)
    choices = generator.defaults.choose({"max_new_tokens": 3, "ignore_eos": True})
    other = generator.prepare([2, 3], choices, lambda _: done.release())
    with wn.profile() as report:
        generator.submit([other, generator.prepare([4], choices, lambda _: done.release())])
        assert done.acquire(timeout=30) and done.acquire(timeout=30)
    assert [(part.sequences, part.calls) for part in report.passes] == [(2, 1), (2, 2)]


def test_batches_on_worker_threads_are_seen_once(monkeypatch):
    monkeypatch.setattr(threads.BLAS, "threads", lambda: 2)
    model = wn.load(FOLDER / "bert", "cpu")
    with wn.profile() as report:
        model.embed(np.full((160, 32), 5))
    assert {part.kind for part in report.passes} == {"forward pass"}
    assert sum(part.calls * part.tokens for part in report.passes) == 160 * 32


def test_other_threads_are_not_seen():
    with wn.profile() as report:
        (thread := threading.Thread(target=lambda: X + X)).start()
        thread.join()
    assert report.passes == () and report.flop_utilisation == 0 and "No model" in str(report)


def test_eager_ops_are_counted_and_a_graph_is_a_pass():
    fast = wn.graph(lambda x: wn.ops.softmax(x * 2))
    with wn.profile() as report:
        for number in range(5):
            fast(wn.ops.relu(X) + number)
        X.rows(0, 0) + 1
    eager, graph = report.passes
    assert [(op.name, op.count) for op in eager.ops] == [("relu", 5), ("add", 5)]
    assert eager.graph_seconds is None and eager.flops == 10 * 32
    assert (graph.calls, [op.name for op in graph.ops]) == (5, ["multiply", "softmax"])


def test_ids_that_change_after_their_call_are_not_read():
    ids, layer = np.array([1, 1, 2], np.int32), wn.nn.Embedding(4, 8)
    with wn.profile() as report:
        layer(wn.from_dlpack(ids))
        ids[:] = 99
    assert report.passes[0].bytes == 4 * (3 + 2 * 8 + 3 * 8)


def test_time_goes_to_the_op_that_took_it(monkeypatch):
    softmax = maths.softmax
    monkeypatch.setattr(maths, "softmax", lambda x: time.sleep(0.03) or softmax(x))
    with wn.profile() as report:
        wn.graph(lambda x: wn.ops.softmax(x + 1) * 2)(X)
    (part,) = report.passes
    assert [op.seconds >= 0.03 for op in part.ops] == [False, True, False]
    assert part.graph_seconds >= 0.03 and part.rows[0].name == "softmax"


@pytest.mark.parametrize(
    ("flops", "nbytes", "kernels", "bound", "share"),
    [(4000, 100, 1, "compute", 0.4), (4000, 500, 1, "memory", 0.5), (4000, 100, 3, "launch", 0.4)],
)
def test_the_bound_and_the_share(flops, nbytes, kernels, bound, share):
    limits = Ceilings("cpu", "", {"float32": 1000}, 100, 2)
    op = judge(Cost("op", "", "float32", flops, nbytes), ("kernel",) * kernels, 10, limits)
    assert (op.bound, op.roofline_share, op.intensity) == (bound, share, flops / nbytes)


def test_a_failed_block_keeps_its_error_and_leaves_nothing_open():
    with pytest.raises(KeyError), wn.profile() as report:
        with pytest.raises(wn.InputError, match="has not ended"):
            str(report)
        with pytest.raises(wn.InputError, match="another profile"), wn.profile():
            pass
        raise KeyError
    assert not OPEN
    with pytest.raises(wn.InputError, match="ended in an error"):
        report.to_json()


def test_a_report_holds_no_weights():
    weight = wn.tensor(np.ones((8, 8), np.float32), device="cpu")
    gone = weakref.ref(weight)
    with wn.profile() as report:
        X @ weight
    del weight
    gc.collect()
    assert gone() is None and report.passes


def test_nothing_is_imported_until_it_is_asked_for():
    code = (
        "import sys, warpnet as wn; wn.load(sys.argv[1], 'cpu').generate([2], max_new_tokens=2);"
        "assert 'warpnet.profiler' not in sys.modules; from warpnet import profile"
    )
    subprocess.run([sys.executable, "-c", code, FOLDER / "decoders/llama"], check=True, cwd=Path(__file__).parents[2])

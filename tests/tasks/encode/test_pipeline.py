"""Long jobs: batching, order, overlap and progress."""

import io
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

import warpnet as wn
from tests.tasks.folders import LONG, pixels
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.numpy.backend import CpuBackend
from warpnet.tasks.encode import batching, pipeline, texts, threads
from warpnet.tasks.faults import require_finite


class PaddingBackend(CpuBackend):
    """Computes on the CPU, asks for batches as a GPU does, and notes what it is given."""

    traits = replace(CudaBackend.traits, prefers_16_bits=False)

    def __init__(self):
        self.batches, self.events = [], []

    def runner(self, function):
        self._runner = super().runner(function)
        return self

    def submit(self, settings, array, rows):
        self.batches.append((settings, array))
        self.events.append("submit")
        return Deferred(self.events, self._runner.submit(settings, array, rows=rows))


class Deferred:
    def __init__(self, events, pending):
        self._events, self._pending = events, pending

    def result(self):
        self._events.append("result")
        return self._pending.result()


@pytest.fixture
def padding(monkeypatch):
    backend = PaddingBackend()
    monkeypatch.setattr("warpnet.tasks.model.get_model_backend", lambda device: backend)
    return backend


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(texts, "_CHUNK_CHARACTERS", 4000)


def sentences(count, longest=30):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(list("abcdefgh"), size)) for size in random.integers(longest, size=count)]


@given(st.lists(st.lists(st.integers(1, 80), min_size=1, max_size=40), max_size=4), st.integers(8, 200))
def test_groups_hold_every_input_once_within_the_budget(chunks, budget):
    lengths = [length for chunk in chunks for length in chunk]
    groups = list(batching.groups([([-length for length in chunk], chunk) for chunk in chunks], budget))
    assert sorted(index for group in groups for index in group.indices) == list(range(len(lengths)))
    for group in groups:
        assert group.lengths == [lengths[index] for index in group.indices] == [-row for row in group.rows]
        assert len(group.rows) == 1 or sum(group.lengths) <= budget


def test_a_long_sequence_shares_its_batch_with_few_short_ones():
    lengths = [4] * 2000 + [8192]
    assert [len(group.rows) for group in batching.groups([(lengths, lengths)], 16384)] == [16, 1985]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=50), st.integers(4, 1000))
def test_chunks_cover_the_inputs_in_order(sizes, chunk_size):
    spans = batching.chunk_spans(np.array(sizes), chunk_size)
    assert [index for span in spans for index in range(*span)] == list(range(len(sizes)))
    assert all(0 < sum(sizes[start:stop]) <= chunk_size + max(sizes) for start, stop in spans)


def test_batch_size_does_not_matter(bert):
    texts = sentences(64)
    whole = bert.embed(texts)
    for size in (1, 7):
        parts = [bert.embed(texts[start : start + size]) for start in range(0, 64, size)]
        assert_allclose(np.concatenate(parts), whole, atol=1e-5)


def test_a_long_job_keeps_order_and_totals_its_cuts(bert, small_chunks):
    kinds = [*sentences(19), LONG]
    picks = np.random.default_rng(1).integers(20, size=500 if bert.device == "cpu" else 5000)
    with pytest.warns(wn.TruncationWarning) as caught:
        vectors = bert.embed([kinds[pick] for pick in picks])
        scores = bert.rerank("cat", [kinds[pick] for pick in picks])
        assert_allclose(vectors, bert.embed(kinds)[picks], atol=1e-5)
        assert_allclose(scores, bert.rerank("cat", kinds)[picks], atol=1e-4)
    assert [warning.message.count for warning in caught] == [(picks == 19).sum()] * 2 + [1, 1]


def test_more_sequences_than_a_grid_axis_holds(bert):
    ids = np.random.default_rng(0).integers(48, size=(70_000 if bert.device != "cpu" else 1100, 1))
    assert_allclose(bert.embed(ids), bert.embed(np.arange(48)[:, None])[ids[:, 0]], atol=1e-5)


def test_a_late_error_has_its_index_and_leaves_nothing_behind(bert, small_chunks):
    before = threading.active_count(), [library["num_threads"] for library in threadpool_info()]
    with pytest.raises(wn.InputError, match="input 300 "):
        bert.embed([*sentences(300), "\ud800", *sentences(300)])
    assert (threading.active_count(), [library["num_threads"] for library in threadpool_info()]) == before


def test_a_bad_result_is_blamed_on_its_own_input():
    rows = np.float32([[1, 1], [1, np.nan], [1e30, 1]])
    with pytest.raises(wn.NumericError, match="input 7 "):
        require_finite(rows, "float16", np.array([3, 7, 5]))
    require_finite(rows[[0, 2]], "float32", range(2))


def test_a_gpu_gets_full_overlapping_batches(bert_folder, padding, small_chunks):
    padding.traits = replace(padding.traits, batch_tokens=1024)
    model, texts = wn.load(bert_folder), sentences(400)
    vectors = model.embed(texts)
    count = len(padding.batches)
    assert padding.events == ["submit"] + ["submit", "result"] * (count - 1) + ["result"]
    assert {capacity.tokens for (capacity, _), _ in padding.batches[:-1]} == {1024}
    assert_allclose(vectors[::40], [model.embed(one) for one in texts[::40]], atol=1e-5)


def test_ids_within_the_budget_are_one_batch(bert_folder, padding):
    model, ids = wn.load(bert_folder), np.ones((512, 32), np.int64)
    assert_allclose(model.embed(ids), model.embed(ids.tolist()))
    assert [settings[0] for settings, _ in padding.batches] == [(16384, 512)] * 2


def test_ready_pixels_reach_the_runner_uncopied(load, padding, monkeypatch):
    model, batch = load(base="vit"), pixels(64 * 32, 32, 3).reshape(64, 32, 32, 3)
    monkeypatch.setitem(sys.modules, "PIL", None)
    logits = model.logits(batch)
    assert_allclose(model.logits(batch[5]), logits[5], atol=1e-5)
    assert_allclose(model.logits(batch[:17]), logits[:17], atol=1e-5)
    found = [(len(array), np.shares_memory(array, batch)) for _, array in padding.batches]
    assert found == [(64, True), (1, True), (18, False)]
    with pytest.raises(wn.UnsupportedError, match="pip install pillow"):
        model.logits(batch[:, :8])


def test_background_work_stays_a_bounded_way_ahead():
    source = iter(range(100))
    results = threads.ahead(lambda item: -item, source, 2, depth=3)
    assert [next(results), next(results)] == [0, -1]
    results.close()
    assert next(source) == 5


@pytest.mark.parametrize(
    ("progress", "terminal", "quiet_seconds", "shown"),
    [
        (True, False, 60, True),
        (False, True, 0, False),
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
    ],
)
def test_progress_bar(bert_folder, monkeypatch, progress, terminal, quiet_seconds, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(pipeline, "_QUIET_SECONDS", quiet_seconds)
    wn.load(bert_folder, "cpu").embed(sentences(100), progress=progress)
    assert ("/100" in stream.getvalue()) == shown

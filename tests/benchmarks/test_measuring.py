import math

import numpy as np
import pytest

from benchmarks.harness import accuracy, corpus, shapes
from benchmarks.harness.cases import WARPNET, compare
from benchmarks.harness.clock import host_times
from benchmarks.harness.trace import MARKER, Activity, call_times


def marker(start):
    return Activity(start, start + 500, f"at::cuda::{MARKER}(long)")


def kernel(start, end):
    return Activity(start, end, "kernel")


def test_a_call_is_the_sum_of_its_kernels_without_gaps():
    timeline = [marker(0), marker(1000), kernel(2000, 5000), kernel(9000, 10000), marker(11000)]
    timeline += [kernel(12000, 14000), marker(15000), marker(16000)]
    assert call_times(reversed(timeline)) == [4.0, 2.0]


def test_overlapping_kernels_count_once():
    assert call_times([marker(0), kernel(1000, 5000), kernel(2000, 3000), kernel(4000, 7000), marker(8000)]) == [6.0]


def test_calls_cut_off_by_the_ends_of_a_trace_are_left_out():
    assert call_times([kernel(0, 900), marker(1000), kernel(2000, 3000), marker(4000), kernel(5000, 9000)]) == [1.0]


def test_host_timing_takes_turns():
    order = []
    times = host_times({name: lambda name=name: order.append(name) for name in "AB"}, rounds=2, turn_s=0)
    assert order == list("ABAB")
    assert set(times) == {"A", "B"}


def test_ratios_are_the_peer_over_warpnet_and_the_better_peer_leads():
    figures = compare("µs", {WARPNET: 2, "copy": 1, "eager": 8, "compiled": 3}, better_of=("eager", "compiled"))
    assert list(figures.ratios.items()) == [("the better of eager and compiled", 1.5), ("copy", 0.5)]


def test_a_peer_that_did_not_run_is_not_replaced_by_a_weaker_one():
    figures = compare("µs", {WARPNET: 2, "eager": 8, "compiled": math.nan}, better_of=("eager", "compiled"))
    assert figures.ratios == {}
    assert figures.error == "compiled did not run"


@pytest.mark.parametrize("fault", [0.0, math.nan, math.inf])
def test_one_wrong_row_among_many_fails_the_check(fault):
    expected = np.random.default_rng(0).standard_normal((100_000, 8), np.float32)
    answer = expected * 1.004
    accuracy.check(WARPNET, answer, expected, accuracy.BFLOAT16)
    answer[77] = fault
    with pytest.raises(accuracy.WrongAnswerError, match="worst row"):
        accuracy.check(WARPNET, answer, expected, accuracy.BFLOAT16)


def test_an_answer_that_only_broadcasts_fails_the_check():
    with pytest.raises(accuracy.WrongAnswerError, match="shape"):
        accuracy.check(WARPNET, np.ones(4), np.ones((2, 4)), accuracy.BFLOAT16)


def test_operation_counts():
    assert shapes.Gemm(2, 3, 5).flops == 60
    assert shapes.Attention(4, 4096, 16, 16, 128).flops == 2**39
    assert shapes.Attention(4, 4096, 16, 4, 128, causal=True).flops == 2**38


def test_the_corpus_repeats_and_mixes_lengths():
    texts = corpus.texts(500)
    lengths = [len(text.split()) for text in texts]
    assert texts == corpus.texts(500)
    assert min(lengths) < 10 < 100 < max(lengths)

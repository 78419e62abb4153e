import math

from benchmarks.harness.cases import WARPNET, Setup, compare


def test_ratios_are_the_peer_over_warpnet_and_the_better_peer_leads():
    figures = compare("µs", {WARPNET: 2, "copy": 1, "eager": 8, "compiled": 3}, better_of=("eager", "compiled"))
    assert list(figures.ratios.items()) == [("the better of eager and compiled", 1.5), ("copy", 0.5)]


def test_a_peer_that_did_not_run_is_not_replaced_by_a_weaker_one():
    figures = compare("µs", {WARPNET: 2, "eager": 8, "compiled": math.nan}, better_of=("eager", "compiled"))
    assert figures.ratios == {}
    assert figures.error == "compiled did not run"


def test_a_row_must_match_every_pattern(tmp_path):
    setup = Setup(tmp_path, tmp_path, 0, only=("8b", "step|throughput"))
    assert setup.selects("Load, decode step", "Llama-3.1-8B, 1 sequence")
    assert not setup.selects("Load, decode step", "Llama-3.2-1B, 1 sequence")
    assert not setup.selects("Load, prefill", "Llama-3.1-8B, 2,048 tokens")

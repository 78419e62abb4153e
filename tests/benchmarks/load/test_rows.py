import pytest

from benchmarks.harness.cases import WARPNET
from benchmarks.load import rows
from benchmarks.load.workloads import Outcome
from benchmarks.peers import vllm_stored
from tuning.random_mixtures import CONFIGS

ROWS = {(row.group, row.name): row for suite in rows.GPU_SUITES for row in rows.rows(suite)}
THROUGHPUT = ROWS["Load, throughput", "Llama-3.1-8B, 96 x 1000/300"]
SIX_SECONDS = Outcome({"call": 6.0}, [])


def test_every_stored_figure_has_a_row():
    dense = [kinds for name, kinds in vllm_stored.FIGURES.items() if name not in CONFIGS]
    stored = sum(len(cases) for kinds in dense for cases in kinds.values())
    assert sum(row.stored_seconds is not None and not row.served for row in ROWS.values()) == stored


def test_without_vllm_a_row_stands_beside_the_stored_figure():
    figures = rows.figures(THROUGHPUT, SIX_SECONDS, None)
    assert figures.ratios == {vllm_stored.NAME: pytest.approx(4800 / 4971)}
    assert (figures.note, figures.error) == ("4,800 against 4,971 output tokens/s", "")


def test_a_live_figure_replaces_the_stored_one():
    assert rows.figures(THROUGHPUT, SIX_SECONDS, Outcome({"call": 9.0}, [])).ratios == {"vLLM": 1.5}


def test_an_engine_that_fails_fails_the_row_and_the_other_keeps_its_figure():
    figures = rows.figures(THROUGHPUT, SIX_SECONDS, "vLLM: it crashed")
    assert (list(figures.values), figures.error) == ([WARPNET, vllm_stored.NAME], "vLLM: it crashed")
    figures = rows.figures(THROUGHPUT, "wrong", SIX_SECONDS)
    assert (figures.values, figures.ratios, figures.error) == ({"vLLM": 6.0}, {}, "wrong")


def test_warm_arrivals_follow_fresh_ones_even_if_those_are_not_selected():
    selected = [row for (group, name), row in ROWS.items() if "8B" in name and group == "Load, warm arrivals"]
    assert list(map(str, rows.workloads_of([*selected, THROUGHPUT]))) == [
        "fresh arrivals",
        "warm arrivals",
        "96 x 1000/300",
    ]

import re
import shutil
from xml.etree import ElementTree

import pytest

from benchmarks.harness import results
from benchmarks.harness.cases import WARPNET, Figures, compare
from benchmarks.harness.results import Result, Row
from benchmarks.parts import PARTS
from benchmarks.report import formats, headline, performance, tables
from benchmarks.report.__main__ import comparison, fill, write_all, write_report
from benchmarks.report.plots import ratio_chart

ROWS = [
    Row("GEMM", "won", compare("µs", {WARPNET: 1.0, "cuBLAS": 8.0})),
    Row("GEMM", "lost", compare("µs", {WARPNET: 4.0, "cuBLAS": 2.0})),
    Row("GEMM", "broken", Figures(error="it ran out of time")),
    Row("Other", "broken", Figures(error="no GPU")),
]


def test_the_summary_gives_the_geometric_mean_and_the_worst_and_counts_failures():
    assert tables.summary_table(ROWS).splitlines()[2:] == [
        "| GEMM | cuBLAS | 2.00x | 0.50x | lost | 2 of 3 |",
        "| Other | failed |  |  |  | 0 of 1 |",
    ]


def test_a_loss_never_rounds_up_to_a_draw():
    assert [tables.ratio_text(ratio) for ratio in (0.999, 1.0, 12.34)] == ["0.99x", "1.00x", "12.3x"]


def test_a_loss_is_drawn_as_long_as_the_same_win():
    svg = ratio_chart("a < b", [("win", 2.0), ("loss", 0.5)])
    win, loss = (int(end) - int(start) for start, end in re.findall(r"M(\d+) \d+H(\d+)v", svg))
    assert win == -loss > 0
    assert "a < b" in ElementTree.fromstring(svg).itertext()


def test_saved_results_fill_the_page_and_leave_its_prose(tmp_path):
    page = shutil.copyfile(results.ROOT / "docs" / "performance.md", tmp_path / "performance.md")
    shutil.copytree(results.ROOT / "docs" / "plots", tmp_path / "plots")
    method = page.read_text(encoding="utf-8").partition("## Method")[2].partition("<!--")[0]
    for part in "gemm", "decoders":
        results.save(Result(part, results.describe_run(gpu=False), ROWS[:3] if part == "gemm" else ROWS[3:]), tmp_path)
    write_report(results.load(tmp_path), page)
    text = page.read_text(encoding="utf-8")
    assert "| [GEMM](plots/gemm.svg) | cuBLAS | 2.00x | 0.50x | lost | 2 of 3 |" in text
    assert "| Other | broken | failed |  |  | failed: no GPU |" in text
    assert method and method in text
    assert [path.name for path in (tmp_path / "plots").iterdir()] == ["gemm.svg"]
    write_report(results.load(tmp_path), page)
    assert page.read_text(encoding="utf-8") == text


def test_the_published_pages_have_the_stored_results(tmp_path):
    shutil.copytree(results.ROOT / "docs", tmp_path / "docs")
    shutil.copy(results.ROOT / "README.md", tmp_path)
    write_all(results.load(results.FOLDER), tmp_path)
    for path in (*tmp_path.rglob("*.md"), *tmp_path.rglob("*.svg")):
        published = results.ROOT / path.relative_to(tmp_path)
        assert path.read_bytes() == published.read_bytes(), "run python -m benchmarks.report"


def test_every_part_has_a_place():
    assert {"quality", *(part for parts in performance.SECTIONS.values() for part in parts)} == set(PARTS)


def test_the_losses_leave_out_draws_and_limits():
    rows = [
        *ROWS,
        Row("Softmax", "wide", compare("µs", {WARPNET: 10.0, "copy bandwidth": 5.0, "eager": 9.8})),
    ]
    losses = performance.blocks([Result("gemm", results.describe_run(gpu=False), rows)], {})["losses"]
    assert losses.splitlines()[2:] == ["| GEMM | cuBLAS | 1 of 3 | 0.50x | lost |"]


def test_the_readme_gets_a_line_for_each_job_and_says_when_a_peer_is_stored():
    rows = [
        Row("FP8, Llama-3.1-8B", "won", compare("ms", {WARPNET: 1.0, "vLLM's FP8 on an H100 (stored)": 8.0})),
        Row("FP8, Llama-3.1-8B", "lost", compare("ms", {WARPNET: 4.0, "vLLM's FP8 on an H100 (stored)": 2.0})),
        Row("FP8, Llama-3.1-8B", "broken", Figures(error="wrong")),
        *ROWS,
    ]
    assert headline.block([Result("fp8", {"card": "a card", "host": "a host"}, rows)]).splitlines()[2:] == [
        "| Llama 8B in FP8 | random | vLLM, from an earlier run | 2.00x | 0.50x | 2 of 3 |",
        "",
        "Measured on a card.",
    ]


def test_the_formats_stand_side_by_side():
    rows = [
        Row("Quantised Llama-3.1-8B, 128-token prompt", "int8", compare("ms", {WARPNET: 2.0, "bfloat16": 5.0})),
        Row("FP8, Llama-3.1-8B", "step, batch 64", compare("ms", {WARPNET: 4.0})),
        Row("KL from float32", "int4", compare("nats", {WARPNET: 0.125})),
    ]
    assert formats.block([Result("fp8", {}, rows)]).replace("not measured", "?").splitlines() == [
        "| Format | KL | Tokens/s, 1 sequence | Tokens/s, 64 sequences |",
        "| --- | --- | --- | --- |",
        "| bfloat16 | ? | 200 | ? |",
        "| fp8 | ? | ? | 16,000 |",
        "| int8 | ? | 500 | ? |",
        "| int4 | 0.1250 | ? | ? |",
    ]


def test_a_page_without_its_markers_is_refused(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- summary --> prose")
    with pytest.raises(ValueError, match="<!-- /summary -->"):
        fill(page, {"summary": "table"})


def test_outcomes_of_tests_and_sanitizers_are_read(tmp_path):
    assert results.check_outcomes(tmp_path) == {}
    suite = '<testsuite tests="10" failures="1" errors="2" skipped="3"/>'
    (tmp_path / "tests.xml").write_text(f"<testsuites>{suite}</testsuites>")
    (tmp_path / "memcheck.log").write_text("========= ERROR SUMMARY: 0 errors\n========= ERROR SUMMARY: 2 errors\n")
    (tmp_path / "racecheck.log").write_text("========= COMPUTE-SANITIZER\n")
    assert results.check_outcomes(tmp_path) == {
        "GPU tests": "4 passed, 3 failed, 3 skipped",
        "memcheck": "0 errors; 2 errors",
        "racecheck": "did not finish",
    }


def test_a_program_that_fails_under_a_sanitizer_is_a_failure(tmp_path):
    (tmp_path / "memcheck.log").write_text("========= ERROR SUMMARY: 0 errors\nmemcheck FAILED with status 1\n")
    (tmp_path / "racecheck.log").write_text("racecheck FAILED with status 127\n")
    assert results.check_outcomes(tmp_path) == {
        "memcheck": "FAILED with status 1 (0 errors)",
        "racecheck": "FAILED with status 127 (did not finish)",
    }


def test_a_figure_without_a_peer_is_no_failure(tmp_path):
    page = shutil.copyfile(results.ROOT / "docs" / "performance.md", tmp_path / "performance.md")
    rows = [Row("Loading", "large", compare("s", {WARPNET: 2.0}, "8 GB/s"))]
    write_report([Result("decoder_scale", results.describe_run(gpu=False), rows)], page)
    text = page.read_text(encoding="utf-8")
    assert "| Loading | large | 2.00 s |  |  | 8 GB/s |" in text
    assert tables.summary_table(rows).endswith("| Loading | no peer |  |  |  | 1 |")


def test_warpnets_figure_and_note_outlast_a_peer_that_failed():
    rows = [Row("Decoders", "small", compare("µs", {WARPNET: 200.0, "peer": float("nan")}, "5,000 tokens/s"))]
    assert tables.group_table(rows).endswith("| small | 200.0 | 5,000 tokens/s; failed: peer did not run |")


def test_a_comparison_gives_each_rows_change_and_marks_those_past_three_percent():
    new = [
        Row("GEMM", "won", compare("µs", {WARPNET: 1.02, "cuBLAS": 8.0})),
        Row("GEMM", "lost", compare("µs", {WARPNET: 5.0, "cuBLAS": 2.0})),
        Row("GEMM", "broken", compare("µs", {WARPNET: 3.0})),
        Row("GEMM", "added", Figures(error="wrong")),
    ]
    text = comparison([Result("gemm", {"host": "one host"}, ROWS)], [Result("gemm", {"host": "another"}, new)])
    assert text.splitlines()[0] == "Old: on one host. New: on another."
    assert text.splitlines()[4:] == [
        "| GEMM | won | 1.00 µs | 1.02 µs | +2.0% | cuBLAS | 8.00x | 7.84x |",
        "| GEMM | lost | 4.00 µs | 5.00 µs | +25.0% WORSE | cuBLAS | 0.50x | 0.40x |",
        "| GEMM | broken | failed | 3.00 µs |  |  |  |  |",
        "| GEMM | added |  | failed |  |  |  |  |",
    ]

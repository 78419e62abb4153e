import subprocess
import sys

from benchmarks.harness import results
from benchmarks.harness.cases import Figures
from benchmarks.harness.results import Result, Row


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--device=cpu", *map(str, arguments)]
    return subprocess.run(command, cwd=results.ROOT, capture_output=True, text=True)


def test_a_selected_row_replaces_its_old_figures_and_the_others_stay(tmp_path):
    old = [Row("Server, one embedding", "tiny BERT", Figures(error="old")), Row("Other", "row", Figures(note="kept"))]
    results.save(Result("server", {}, old), tmp_path)
    done = benchmarks("server", "--only=one embedding", "--results", tmp_path, "--checkpoints", tmp_path / "kept")
    assert done.returncode == 0, done.stderr
    new, other = results.load(tmp_path)[0].rows
    assert (list(new.figures.ratios), other) == (["the library call"], old[1])
    assert list((tmp_path / "kept").glob("tiny-Llama-*/config.json"))


def test_a_run_that_could_measure_nothing_is_refused():
    assert "no row matches" in benchmarks("server", "--only=nothing").stderr
    assert "gemm needs a GPU" in benchmarks("gemm").stderr

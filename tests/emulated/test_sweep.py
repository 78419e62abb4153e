"""The GEMM sweep builds only launches that can run, and the fit reads what it writes."""

import gzip
import io
import itertools
import json
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.harness import shapes
from tests.cuda.forcing import H100
from tests.emulated import kernels
from tuning import sweep, sweep_blocks, sweep_gemm
from tuning.sweep_blocks import DecoderPass, EncoderPass
from tuning.synthetic_network import SHAPES, RandomSource, Shape
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.ops.linear import gemm_cost
from warpnet.backends.cuda.ops.linear.gemm import choose_gemm
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan
from warpnet.core.operands import Heads

TINY = Shape(0, 64, 128, Heads(2, 1, 32), 200)


def lasts(params):
    """The microseconds that the emulated clock gives a launch. Plans differ in their blocks."""
    return 10 + params.get("blocks", 0) / 100


@pytest.fixture
def timing(backend, monkeypatch):
    """In place of `benchmarks.harness.timing`. It runs every call."""
    ran = []

    def durations(call):
        call()
        backend.gpu.current.synchronize()
        found, ran[:] = list(ran), []
        return found

    def launch_times(calls, launches):
        found = [[np.nan, *durations(call)[1:]] for call in calls]
        assert all(len(own) == launches for own in found)
        return found

    def run(find, launches, *, dependent):
        ran.extend(lasts(params) for _, params in launches)
        usual(find, launches, dependent=dependent)

    usual = kernels.run
    monkeypatch.setattr(kernels, "run", run)
    timing = SimpleNamespace(
        start=lambda: None,
        launch_times=launch_times,
        time_each=lambda calls: [sum(durations(call)) for call in calls],
        replay_times=lambda calls, rounds=3: [sum(durations(call)) for call in calls],
    )
    monkeypatch.setattr(sweep, "_harness", lambda _: timing)
    monkeypatch.setattr(sweep_gemm, "POOL_BYTES", 1 << 20)
    monkeypatch.setattr(sweep_gemm, "_ROUNDS", 1)
    monkeypatch.setattr(probe, "gpus", lambda: [{"name": "An emulated card"}])
    return timing


def check(timings):
    """Each plan has its own launch's time. Returns the problems."""
    timings = list(timings)
    for problem, times in timings:
        assert len(times) > 1 and list(times) == sweep_gemm.rivals(problem, H100)
        assert list(times.values()) == pytest.approx([lasts(plan._asdict()) for plan in times])
    return [problem for problem, _ in timings]


def test_lone_launches(backend, timing):
    kinds = [{}, {"activated": True, "gated": True}, {"residual": True}, {"residual": True, "fp32_out": True}]
    problems = [Gemm(70, 128, 192, "bfloat16", **kind) for kind in kinds]
    problems.append(Gemm(1, 77, 64, "bfloat16", misaligned=True))
    assert check(sweep_gemm.LoneLaunches(RandomSource(backend)).times(problems, timing)) == problems


@pytest.mark.parametrize(("norm_first", "gated"), [(False, False), (True, False), (True, True)])
def test_an_encoders_four_gemms_have_folded_norms(backend, timing, norm_first, gated):
    (variants,) = EncoderPass(64, 128, 32, 2, 9, norm_first, gated).variants(RandomSource(backend))
    problems = check(sweep_blocks.times(variants, timing))
    assert sorted((problem.n, problem.k) for problem in problems) == [(64, 64), (64, 128), (128, 64), (192, 64)]
    assert all(problem.in_graph and (problem.takes_norm or problem.feeds_norm) for problem in problems)


@pytest.mark.parametrize("prompts", [False, True])
def test_a_decoders_gemms_and_its_head(backend, timing, monkeypatch, prompts):
    monkeypatch.setattr(sweep_blocks, "_MOST_LAYERS", 2)
    monkeypatch.setattr(sweep_blocks, "_CONTEXT", 5)
    monkeypatch.setattr(sweep_blocks, "_LONGEST_PROMPT", 5)
    found = DecoderPass(TINY, 10, prompts).variants(RandomSource(backend))
    problems = check(timings for variants in found for timings in sweep_blocks.times(variants, timing))
    usual = Gemm(10, 128, 64, "bfloat16", in_graph=True)
    assert problems == [
        usual,
        usual._replace(n=64, residual=True, fp32_out=True),
        usual._replace(gated=True, activated=True),
        usual._replace(n=64, k=128, residual=True, fp32_out=True),
        usual._replace(n=200, fp32_out=True),
    ]


def test_other_long_gemms_are_left_out_of_a_graph(backend, timing, monkeypatch):
    monkeypatch.setattr(sweep_blocks, "_LONG_MICROSECONDS", 0)
    variants, _ = DecoderPass(TINY, 10, prompts=True).variants(RandomSource(backend))
    assert len(check(sweep_blocks.times(variants, timing))) == 4
    assert [(params["n"], params["k"]) for name, params in backend.gpu.graphs[-1] if "gemm" in name] == 5 * [(64, 128)]


def test_the_usual_plan_is_among_the_rivals():
    for problem in sweep.layers(random.Random(0), 50):
        problem = problem._replace(in_graph=True)
        assert choose_gemm(problem, H100) in sweep_gemm.rivals(problem, H100)


def test_the_listed_passes_have_both_llamas_from_3_to_8192_rows():
    passes = {(work.shape, work.rows) for work in sweep.listed_passes() if getattr(work, "with_head", False)}
    assert passes >= set(itertools.product((SHAPES["1b"], SHAPES["8b"]), (3, 512, 8192)))


def test_a_sweep_starts_with_listed_shapes_and_stops_in_time(timing, monkeypatch, tmp_path):
    for name in ("OTHER_GEMM", "GEMM_GELU", "OTHER_GEMM_GELU"):
        monkeypatch.setattr(shapes, name, ())
    monkeypatch.setattr(shapes, "GEMM", (shapes.Gemm(20, 64, 128),))
    monkeypatch.setattr(sweep, "listed_passes", lambda: [DecoderPass(TINY, 9, prompts=True)] * 2)
    assert sweep.main(["gemm", "encoder", "--seconds", "0", "--output", str(tmp_path)]) == 0
    for kind, groups in (("gemm", ["alone, listed"]), ("encoder", 5 * ["decoders, listed"])):
        first, *records = map(json.loads, (tmp_path / f"{kind}.jsonl").read_text().splitlines())
        assert first["card"] == "An emulated card" and [record["group"] for record in records] == groups
        assert all(GemmPlan(*plan).blocks for record in records for plan, _ in record["times"])


@pytest.mark.parametrize(("kind", "problems"), [("attention", 1), ("rows", 2)])
def test_the_other_kinds_run_each_plans_own_kernel(backend, timing, monkeypatch, tmp_path, kind, problems):
    def operands(*sizes):
        tensors = [RandomSource(backend).random(size, "bfloat16") for size in sizes]
        return SimpleNamespace(warpnet=lambda function: partial(function, *tensors), peer=lambda _: None)

    def device_times(calls, **_):
        plans = [plan for plan in calls if plan != "copy"]
        for plan in plans:
            calls[plan]()
        assert len(plans) > 1 and launched[-len(plans) :] == [f"{plan.kernel}.bfloat16" for plan in plans]
        return dict.fromkeys(calls, 1.0)

    launched, timing.Operands, timing.device_times = [], operands, device_times
    monkeypatch.setattr(backend.gpu, "launch", lambda launches, _: launched.extend(each.kernel for each in launches))
    monkeypatch.setattr(shapes, "ATTENTION", (shapes.Attention(2, 20, 2, 1, 64),))
    monkeypatch.setattr(sweep, "_ROW_ELEMENTS", 1000)
    assert sweep.main([kind, "--seconds", "0", "--output", str(tmp_path)]) == 0
    assert len((tmp_path / f"{kind}.jsonl").read_text().splitlines()) == 1 + problems


def test_a_failure_loses_only_its_own_job(capsys):
    def job(works):
        if not works:
            raise RuntimeError("the profiler lost a record")
        return [("a problem", {"a plan": 1.23456})]

    jobs = (sweep.Job("", partial(job, works)) for works in itertools.chain([1, 0, 1], itertools.repeat(0)))
    assert sweep.run(jobs, 60, file := io.StringIO()) == (2, 6)
    assert file.getvalue().count("1.235") == 2 and "lost a record" in capsys.readouterr().err


def test_the_fit_learns_a_card_unlike_the_stored_one(monkeypatch, tmp_path, capsys):
    pytest.importorskip("scipy")
    from tuning import fit

    monkeypatch.setattr(fit, "_STEPS", 20)
    rates = gemm_cost.Rates(swapped_launch=5, piece=0.2, refill=0.5)
    records = [{"kind": "gemm", "target": H100}]
    for problem in sweep.layers(random.Random(0), 100):
        plans = sweep_gemm.rivals(problem, H100)
        times = [[plan, float(gemm_cost.formula(gemm_cost.describe(plan, problem, H100), rates))] for plan in plans]
        records.append({"group": "alone", "problem": problem, "times": times})
    (path := tmp_path / "gemm.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    fit.main([str(path), "--output", str(tmp_path / "model.json")])

    _, count, *cells = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("all")).split()
    formula, corrected, stored = (float(cell[:-1]) for cell in cells if len(cell.partition(".")[2]) == 3)
    assert 10 < int(count) < 40 and max(formula, corrected) < 0.5 < 2 < stored
    monkeypatch.setattr(gemm_cost, "FITTED", tmp_path / "model.json")
    monkeypatch.setattr(gemm_cost, "_stored", gemm_cost._stored.__wrapped__)
    assert fit.regrets(fit.read(path), gemm_cost.fitted.__wrapped__()).mean() < 0.005

import os
import time
from functools import partial

from benchmarks.harness.cases import Case, Figures
from benchmarks.harness.workers import Worker


def measure_all(*cases):
    worker = Worker(cases)
    try:
        worker.wait_until_prepared(time.monotonic() + 60)
        return [worker.measure(case) for case in cases]
    finally:
        worker.stop()


def case(name, measure=None, prepare=int, limit_s=60):
    return Case("group", name, measure or partial(Figures, note=name), prepare, limit_s=limit_s)


def test_an_error_a_hang_or_a_crash_costs_only_its_own_row():
    found = measure_all(
        case("unprepared", prepare=partial(int, "early")),
        case("raises", partial(int, "late")),
        case("hangs", partial(time.sleep, 600), limit_s=0.1),
        case("crashes", partial(os._exit, 7)),
        case("works"),
    )
    assert [figures.error for figures in found] == [
        "ValueError: invalid literal for int() with base 10: 'early'",
        "ValueError: invalid literal for int() with base 10: 'late'",
        "it ran out of time",
        "its process died with status 7",
        "",
    ]
    assert found[-1].note == "works"

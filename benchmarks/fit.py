"""Fit the GEMM cost model to the timings of `benchmarks.sweep`: `python -m benchmarks.fit FILE ...`.

It prints the coefficients for `Rates` in warpnet/backends/cuda/choose_gemm.py, and how much slower than the fastest
timed plan the model's choice is: on the half of the problems that a first fit did not see, then on all of them.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from warpnet.backends.cuda.choose_gemm import Rates, Work, describe, predict
from warpnet.backends.cuda.gemm_plans import Gemm, GemmPlan
from warpnet.core.dtypes import Array


class Timed(NamedTuple):
    """One problem's Hopper plans."""

    problem: Gemm
    plans: list[GemmPlan]
    work: Array
    times: Array


def read(path: Path, multiprocessors: int) -> list[Timed]:
    found = []
    for line in path.read_text().splitlines():
        record = json.loads(line)
        problem = Gemm(*record["problem"])
        timed = {GemmPlan(*plan[:9]): time for plan, time in record["times"] if plan != "peer" and time > 0}
        if plans := [plan for plan in timed if plan.blocks]:
            work = np.array([describe(plan, problem, multiprocessors) for plan in plans], float)
            found.append(Timed(problem, plans, work, np.array([timed[plan] for plan in plans])))
    return found


def fit(problems: list[Timed]) -> Rates:
    """Only the ranking within a problem matters, so each may be off by a common factor, and fast plans weigh most."""
    work = Work(*np.concatenate([timed.work for timed in problems]).T)
    logs = np.log(np.concatenate([timed.times for timed in problems]))
    weights = np.concatenate([(timed.times.min() / timed.times) ** 4 for timed in problems])
    owner = np.repeat(np.arange(len(problems)), [len(timed.times) for timed in problems])

    def errors(log_rates: Array) -> Array:
        wrong = np.log(predict(work, Rates(*np.exp(log_rates)))) - logs
        common = np.bincount(owner, weights * wrong) / np.bincount(owner, weights)
        return np.concatenate([np.sqrt(weights) * (wrong - 0.8 * common[owner]), 0.02 * (log_rates - np.log(Rates()))])

    return Rates(*np.exp(least_squares(errors, np.log(Rates()), loss="soft_l1", f_scale=0.05).x))


def regrets(problems: list[Timed], rates: Rates) -> Array:
    """Each problem's chosen time over its best."""
    return np.array(
        [timed.times[predict(Work(*timed.work.T), rates).argmin()] / timed.times.min() for timed in problems]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--multiprocessors", type=int, default=132)
    options = parser.parse_args()
    problems = [timed for path in options.files for timed in read(path, options.multiprocessors)]
    rates = fit(problems)
    print("\n".join(f"{name}: float = {value:.3g}" for name, value in rates._asdict().items()))
    for label, found in (("unseen", regrets(problems[1::2], fit(problems[::2]))), ("all", regrets(problems, rates))):
        print(f"{label}: {len(found)} problems, mean {found.mean():.3f}, worst {found.max():.3f}")


if __name__ == "__main__":
    main()

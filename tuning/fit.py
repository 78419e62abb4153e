"""Fit the GEMM cost model to the timings of `tuning.sweep`: `python -m tuning.fit FILE ...`.

It writes warpnet/backends/cuda/gemm_cost.json, and prints how much slower than the fastest timed plan the model's
choice is: on a quarter of the problems that a first fit did not see, then on all of them.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, minimize

from warpnet.backends.cuda.ops.linear.gemm_cost import (
    FITTED,
    Correction,
    CostModel,
    Rates,
    Work,
    describe,
    features,
    formula,
)
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan
from warpnet.backends.cuda.target import Target
from warpnet.core.dtypes import Array

_HIDDEN, _DECAY, _STEPS = 64, 0.1, 1500
_NOISE = 0.03  # errors in a time's logarithm count by their square up to here, and linearly beyond
_CAUTION = 0.5  # a time that is too low costs more than one too high, which favours plans that are never slow
_FORGIVEN = 0.9  # only the ranking within a problem matters, so this share of its mean error is let off


class Timed(NamedTuple):
    """One problem's Hopper plans."""

    problem: Gemm
    plans: list[GemmPlan]
    work: Array
    times: Array


def read(path: Path) -> list[Timed]:
    found = []
    for record in map(json.loads, path.read_text().splitlines()):
        if record["kind"] == "Gemm":
            problem, target = Gemm(*record["problem"]), Target(*record["target"])
            timed = {GemmPlan(*plan): time for plan, time in record["times"] if plan != "peer" and time > 0}
            if plans := [plan for plan in timed if plan.blocks]:
                work = np.array([describe(plan, problem, target) for plan in plans], float)
                found.append(Timed(problem, plans, work, np.array([timed[plan] for plan in plans])))
    return found


class _Samples:
    """Every plan of every problem. The fast ones weigh most."""

    def __init__(self, problems: list[Timed]) -> None:
        self.table = np.concatenate([timed.work for timed in problems])
        self.logs = np.log(np.concatenate([timed.times for timed in problems]))
        self.weights = np.concatenate([(timed.times.min() / timed.times) ** 3 for timed in problems])
        self._owner = np.repeat(np.arange(len(problems)), [len(timed.times) for timed in problems])
        self._totals = np.bincount(self._owner, self.weights)

    def shared(self, weighted: Array) -> Array:
        """What is let off each sample, given every sample's error times its weight."""
        return _FORGIVEN * (np.bincount(self._owner, weighted) / self._totals)[self._owner]


def _fit_rates(samples: _Samples) -> Rates:
    work, start = Work(*samples.table.T), np.log(Rates())

    def errors(log_rates: Array) -> Array:
        wrong = np.log(formula(work, Rates(*np.exp(log_rates)))) - samples.logs
        wrong -= samples.shared(samples.weights * wrong)
        return np.concatenate([np.sqrt(samples.weights) * wrong, 0.1 * (log_rates - start)])

    return Rates(*np.exp(least_squares(errors, start, loss="soft_l1", f_scale=_NOISE).x))


def _fit_correction(samples: _Samples, rates: Rates) -> Correction:
    times = formula(Work(*samples.table.T), rates)
    raw, wanted = features(samples.table, times), samples.logs - np.log(times)
    centre, spread = raw.mean(0), np.maximum(raw.std(0), 0.05)

    def unflatten(values: Array) -> Correction:
        rows = values.reshape(-1, _HIDDEN)
        return Correction(centre, spread, rows[:-2], rows[-2], rows[-1])

    start = np.random.default_rng(0).normal(0, 0.1, (raw.shape[1] + 2) * _HIDDEN)
    inputs = unflatten(start).inputs(raw).astype(np.float32)

    def loss_and_gradient(values: Array) -> tuple[float, Array]:
        layer = unflatten(values.astype(np.float32))
        hidden = np.tanh(inputs @ layer.weights + layer.biases)
        wrong = hidden @ layer.outputs - wanted
        wrong -= samples.shared(samples.weights * wrong)
        sizes = np.hypot(wrong, _NOISE)
        losses, slopes = sizes - _CAUTION * wrong, samples.weights * (wrong / sizes - _CAUTION)
        slopes = (slopes - samples.weights * samples.shared(slopes)).astype(np.float32)
        back = np.outer(slopes, layer.outputs) * (1 - hidden * hidden)
        gradient = np.vstack([inputs.T @ back, back.sum(0), slopes @ hidden]).ravel()
        return samples.weights @ losses + _DECAY * values @ values, gradient + 2 * _DECAY * values

    return unflatten(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _STEPS}).x)


def fit(problems: list[Timed]) -> CostModel:
    rates = _fit_rates(_Samples(problems[::3]))  # a few numbers need no more
    return CostModel(rates, _fit_correction(_Samples(problems), rates))


def regrets(problems: list[Timed], model: CostModel) -> Array:
    """Each problem's chosen time over its best."""
    return np.array([timed.times[model(timed.work).argmin()] / timed.times.min() for timed in problems])


def save(model: CostModel, path: Path) -> None:
    parts = {"rates": {name: float(f"{rate:.4g}") for name, rate in model.rates._asdict().items()}}
    parts |= {name: values.round(4).tolist() for name, values in model.correction._asdict().items()}
    lines = ",\n".join(f'"{name}": {json.dumps(values)}'.replace("], [", "],\n[") for name, values in parts.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=FITTED)
    options = parser.parse_args()
    problems = [timed for path in options.files for timed in read(path)]
    model, seen = fit(problems), [timed for index, timed in enumerate(problems) if index % 4]
    save(model, options.output)
    for label, tried, judge in (("unseen", problems[::4], fit(seen)), ("all", problems, model)):
        for place, in_graph in (("alone", False), ("in a graph", True)):
            if len(found := regrets([timed for timed in tried if timed.problem.in_graph == in_graph], judge)):
                print(f"{label}, {place}: {len(found)} problems, mean {found.mean():.3f}, worst {found.max():.3f}")


if __name__ == "__main__":
    main()

"""Fit the GEMM cost model to the timings of `tuning.sweep`: `python -m tuning.fit [FILE ...] [--output FILE]`.

It writes gemm_cost.json, by default from the timings in tuning/timings. It prints each model's *regret*: how much
slower its choice is than the fastest timed plan. The first table is of a quarter of the shapes, which a trial fit
did not see.
"""

import argparse
import gzip
import json
import zlib
from collections.abc import Callable, Mapping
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
    fitted,
    formula,
    winner_key,
)
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan, gemm_plans
from warpnet.backends.cuda.target import Target
from warpnet.core.dtypes import Array

TIMINGS = Path(__file__).with_name("timings")
# Problems whose winner in the sweep lost in the `gemm` benchmark, which has more samples. They only decide winners.
_REPEATED = "listed, repeated"
_HIDDEN, _DECAY, _STEPS = 64, 0.1, 1500
_NOISE = 0.03  # errors in a time's logarithm count by their square up to here, and linearly beyond
_CAUTION = 0.5  # a time that is too low costs more than one too high, which favours plans that are never slow
_FORGIVEN = 0.9  # only the ranking within a problem matters, so this share of its mean error is let off


Predictor = Callable[[Array], Array]
"""Gives a time for each row of `Work`."""


class Timed(NamedTuple):
    """One problem: a row of `Work` for each timed plan, and for each of the other Hopper plans."""

    group: str
    problem: Gemm
    plans: list[GemmPlan]
    work: Array
    times: Array
    untimed: Array

    @property
    def held_out(self) -> bool:
        """Whether the trial fit must not see it. All problems of one size go together."""
        return zlib.crc32(repr(self.problem[:3]).encode()) % 4 == 0


def read(path: Path) -> list[Timed]:
    """The problems of a sweep's file, which may have been through gzip."""

    def table(plans: list[GemmPlan]) -> Array:
        return np.array([describe(plan, problem, target) for plan in plans], float).reshape(-1, len(Work._fields))

    data, found = path.read_bytes(), []
    for record in map(json.loads, (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()):
        if "target" in record:  # a sweep's first line
            if record["kind"] not in ("gemm", "encoder"):
                raise SystemExit(f"{path} holds a sweep of {record['kind']}, not of GEMMs")
            target = Target(*record["target"])
            continue
        problem, times = Gemm(*record["problem"]), {GemmPlan(*plan): time for plan, time in record["times"] if time > 0}
        if times:
            others = [plan for plan in gemm_plans(problem, target) if plan.blocks and plan not in times]
            plans, taken = list(times), np.array(list(times.values()))
            found.append(Timed(record["group"], problem, plans, table(plans), taken, table(others)))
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
    """The formula's rates, which are the best for it alone, and then the correction."""
    samples = _Samples(problems)
    rates = _fit_rates(samples)
    return CostModel(rates, _fit_correction(samples, rates))


def regrets(problems: list[Timed], predict: Predictor) -> Array:
    """The share by which the plan that it likes best, of those that were timed, is slower than the fastest."""
    return np.array([timed.times[predict(timed.work).argmin()] / timed.times.min() - 1 for timed in problems])


def _untimed_share(problems: list[Timed], predict: Predictor) -> float:
    """How often it would rather have a plan that was not timed, whose true regret is unknown."""
    return np.mean([predict(np.vstack([each.work, each.untimed])).argmin() >= len(each.work) for each in problems])


def _predictors(model: CostModel) -> dict[str, Predictor]:
    return {
        "formula alone": lambda table: formula(Work(*table.T), model.rates),
        "with correction": model,
        "stored model": fitted(),
    }


def report(title: str, problems: list[Timed], predictors: Mapping[str, Predictor]) -> None:
    """Print each predictor's regrets, for each group of problems and for all."""
    groups = sorted({timed.group for timed in problems})
    rows = {group: [timed for timed in problems if timed.group == group] for group in groups} | {"all": problems}
    print(f"\n{title}: mean, 95th percentile and worst regret, and (choices that were not timed)")
    print(f"{'':<18}{'problems':>9}" + "".join(f"{name:>31}" for name in predictors))
    for group, own in rows.items():
        cells = []
        for predict in predictors.values():
            found, untimed = regrets(own, predict), _untimed_share(own, predict)
            cells.append(f"{found.mean():.2%} {np.quantile(found, 0.95):6.1%} {found.max():6.1%} ({untimed:3.0%})")
        print(f"{group:<18}{len(own):>9}" + "".join(f"{cell:>31}" for cell in cells), flush=True)


def winners(problems: list[Timed], model: CostModel) -> dict[str, GemmPlan]:
    """The fastest plan of each listed or in-graph problem for which `model` would choose a slower or untimed one."""
    found = {}
    for timed in (each for each in problems if each.problem.in_graph or "listed" in each.group):
        choice, key = model(np.vstack([timed.work, timed.untimed])).argmin(), winner_key(timed.problem)
        found.pop(key, None)  # a later sweep had better rivals
        if choice >= len(timed.times) or timed.times[choice] > (1 + _NOISE / 2) * timed.times.min():
            found[key] = timed.plans[timed.times.argmin()]
    return found


def save(model: CostModel, winners: Mapping[str, GemmPlan], path: Path) -> None:
    parts = {"rates": {name: float(f"{rate:.4g}") for name, rate in model.rates._asdict().items()}}
    parts |= {name: values.round(4).tolist() for name, values in model.correction._asdict().items()}
    lines = ",\n".join(f'"{name}": {json.dumps(values)}'.replace("], [", "],\n[") for name, values in parts.items())
    table = ",\n".join(f'"{key}": {json.dumps(plan)}' for key, plan in sorted(winners.items()))
    path.write_text(f'{{\n{lines},\n"winners": {{\n{table}\n}}\n}}\n')


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(TIMINGS.glob("*.jsonl.gz")))
    parser.add_argument("--output", type=Path, default=FITTED)
    options = parser.parse_args(arguments)
    every = sorted((timed for path in options.files for timed in read(path)), key=lambda each: each.group == _REPEATED)
    problems = [timed for timed in every if timed.group != _REPEATED]
    seen, unseen = ([timed for timed in problems if timed.held_out == held] for held in (False, True))
    if not (seen and unseen):
        parser.error(f"{len(problems)} timed problems are too few; run python -m tuning.sweep gemm encoder")
    report("Unseen problems", unseen, _predictors(fit(seen)))
    model = fit(problems)
    report("All problems, after fitting to all", problems, _predictors(model))
    save(model, winners(every, model), options.output)


if __name__ == "__main__":
    main()

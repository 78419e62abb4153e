"""Time a decoder's whole step under each candidate schedule: `python -m tuning.sweep_decode [SHAPE ...]`.

The kernels of a step overlap, so none has a time of its own. What is printed for each is what the step saves without
it, for each layer. Schedules are tried for one kind of op at a time, keeping the best. Every timing goes to `--output`.
"""

import argparse
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tuning.synthetic_network import SHAPES, RandomDecoder, RandomSource, entries, pages_of
from tuning.variants import Variants, choosing
from warpnet.backends import get_backend
from warpnet.backends.cuda.compiler import lower
from warpnet.backends.cuda.launch import Launch
from warpnet.backends.cuda.ops.attention import Attend, attention_tiles
from warpnet.backends.cuda.ops.decode_attention import Decode, decode_plans
from warpnet.backends.cuda.ops.linear.fp8_plans import Product
from warpnet.backends.cuda.ops.linear.project import Projection, schedule
from warpnet.core.ops import Attention, Linear, Sample
from warpnet.core.program import Node
from warpnet.core.sampling import Sampling
from warpnet.engine.step import Entry

SECONDS = 0.012  # for each timing, or two steps if they take longer
SHORT, LONG, PROMPT, BATCH = 200, 8192, 2048, 64
RUNNER_STEPS, UPLOAD_BYTES = 40, 1 << 29
PROJECTIONS = ("qkv", "out", "up", "down", "head")
_SWITCHES = ("early", "dry_run", "evict_first", "bulk")


def _turn_off(switch: str, launch: Launch) -> None:
    for params in (launch.params, getattr(launch.params, "overlap", None)):
        if hasattr(params, switch):
            setattr(params, switch, False)


def _brief(plan: Any) -> str:
    """Its kernel, and the numbers of its schedule."""
    return f"{plan.kernel}{tuple(value for value in plan if type(value) is int)}" if plan else "GEMM"


class Step:
    """One step's graph, built anew for each set of choices. An op's *role* is what it does in its layer."""

    def __init__(self, model: RandomDecoder, step: list[Entry], label: str, log: list[Any]) -> None:
        self.label, self.chosen = label, {}
        self.usual: dict[str, tuple[Any, Any]] = {}  # for each role, the last problem and the plan chosen for it
        self._backend, self._log, self._variants = model.backend, log, Variants(model.source, *model.step(step))
        names = iter([*PROJECTIONS[:-1] * model.shape.layers, "head"])
        kinds, nodes = {Attention: "attention", Sample: "sample"}, self._variants.program.nodes
        self._roles = [next(names) if type(op) is Linear else kinds.get(type(op)) for op, _ in nodes]

    def _lower(self, chosen: Mapping[str, Any]) -> list[list[Launch]]:
        program, present_role = self._variants.program, None

        def nodes() -> Iterator[Node]:
            nonlocal present_role
            for role, node in zip(self._roles, program.nodes, strict=True):
                present_role = role
                yield node

        def choose(problem: Any, usual: Any) -> Any:
            if not isinstance(problem, Projection | Product | Decode | Attend):
                return usual
            self.usual[present_role] = problem, usual
            return usual and chosen.get(present_role, usual)

        with choosing(choose):
            return lower(nodes(), program.inputs, self._backend.target, in_graph=True)

    def time(self, chosen: Mapping[str, Any] = {}, without: str = "", off: str = "", dependent: bool = True) -> float:
        """Microseconds, with these plans for some roles, one role left out, or one switch of the params turned off."""
        groups = zip(self._roles, self._lower({**self.chosen, **chosen}), strict=True)
        launches = [launch for role, group in groups if role != without for launch in group]
        for launch in launches:
            _turn_off(off, launch)
        gpu, replay = self._backend.gpu, self._variants.graph(launches, dependent=dependent)

        def seconds(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                replay()
            gpu.wait(gpu.current_stream())
            return (time.perf_counter() - start) / count

        with gpu.active():
            seconds(1)
            count = max(int(SECONDS / 2 / seconds(1)), 1)
            microseconds = 1e6 * min(seconds(count), seconds(count))
        self._log.append([self.label, repr(chosen), without, off, dependent, microseconds])
        return microseconds

    def report(self) -> None:
        total = self.time()
        counts = {role: self._roles.count(role) for role in self._roles if role}
        saved = (f"{role} {(total - self.time(without=role)) / count:.2f}" for role, count in counts.items())
        print(f"{self.label}: {total:.1f} us; each {', '.join(saved)}", flush=True)

    def switches(self) -> None:
        times = {f"no {name}": self.time(off=name) for name in _SWITCHES} | {"serial": self.time(dependent=False)}
        print("  " + ", ".join(f"{name} {value:.1f}" for name, value in times.items()), flush=True)

    def tune(self, role: str, plans: Iterable[Any]) -> None:
        usual = self.usual[role][1]
        times = {plan: self.time({role: plan}) for plan in dict.fromkeys([usual, *plans])}
        ranked = sorted(times, key=times.__getitem__)
        self.chosen[role] = ranked[0]
        listed = (f"{_brief(plan)} {times[plan]:.1f}" for plan in (usual, *ranked[:3]))
        print(f"  {role}: usual {'; '.join(listed)}".replace(", ", ","), flush=True)

    def tune_projections(self) -> None:
        """Plans print as the threads of a norm, blocks, tile columns, chunk and stages."""
        target = self._backend.target
        sms = target.multiprocessors
        options = [(rows, size << 10, sms) for rows, size in product((8, 16, 32), (16, 32, 48))]
        options += [(8, 8 << 10, sms), (32, 48 << 10, sms // 2), (16, 32 << 10, sms, 226 << 10)]
        options += [(16, 24 << 10, 2 * sms, 56 << 10), (8, 16 << 10, sms, 74 << 10)]
        for role in PROJECTIONS:
            plans = (schedule(self.usual[role][0], target, *option) for option in options)
            self.tune(role, filter(None, plans))

    def tune_attention(self) -> None:
        """Decoding plans print as warps, splits and least slices."""
        (problem, usual), target = self.usual["attention"], self._backend.target
        if isinstance(problem, Attend):
            plans = [tile for tile in attention_tiles(problem, target) if tile.size == usual.size]
            return self.tune("attention", (tile for tile in plans if "mma" in tile.family))
        splits = {usual.splits, 2 * usual.splits, max(usual.splits // 2, 1)}
        shapes = [plan for plan in decode_plans(problem, target) if plan.splits == 1 and plan.warps != 5]
        self.tune("attention", (plan._replace(splits=count) for plan in shapes for count in splits))


def through_the_runner(model: RandomDecoder, sampling: Sampling, steps: int) -> str:
    """Tokens a second with two steps in flight, and the host's time for each submission."""
    program, packed = model.step(entries(1, SHORT, sampling=sampling))
    step, submitting = model.backend.step_runner().compile(program), 0.0
    for pending in [step.start(packed), step.start(packed)]:
        pending.results()
    start, pending = time.perf_counter(), step.start(packed)
    for _ in range(steps - 1):
        before = time.perf_counter()
        earlier, pending = pending, step.start(packed)
        submitting += time.perf_counter() - before
        earlier.results()
    token = pending.results()[0][0]
    rate = steps / (time.perf_counter() - start)
    return f"{rate:.0f} tokens/s (submit {1e6 * submitting / (steps - 1):.1f} us, token {token})"


def sweep(name: str, tune: bool, log: list[Any]) -> None:
    pages = max(pages_of(BATCH, SHORT), pages_of(1, LONG))
    model = RandomDecoder(RandomSource(get_backend("cuda")), SHAPES[name], pages)

    def step(batch: int, length: int, *, prompts: bool = False) -> Step:
        label = f"{name} {batch} x {length}{' prefill' if prompts else ''}"
        return Step(model, entries(batch, length, prompts=prompts), label, log)

    samplings = {"greedy": Sampling(), "top-k": Sampling(0.7, 50, 0.9, penalty=1.1), "top-p": Sampling(0.7, top_p=0.9)}
    rates = (f"{label} {through_the_runner(model, rule, RUNNER_STEPS)}" for label, rule in samplings.items())
    print(f"\n{name}: {', '.join(rates)}", flush=True)
    (single := step(1, SHORT)).report()
    single.switches()
    if tune:
        single.tune_projections()
        single.tune_attention()
        single.report()
    for other in (step(1, LONG), step(BATCH, SHORT), step(1, PROMPT, prompts=True)):
        other.report()
        if tune:
            other.tune_attention()
    for batch in (2, 4, 8, 16):
        few = step(batch, SHORT)
        as_gemms = few.time(dict.fromkeys(PROJECTIONS))
        print(f"{few.label}: {few.time():.1f} us, or {as_gemms:.1f} by GEMMs", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; by default all")
    parser.add_argument("--no-tuning", action="store_true", help="time only the usual plans")
    parser.add_argument("--output", type=Path, default=Path("build/sweep/decode.json"))
    options, log = parser.parse_args(arguments), []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.shapes or SHAPES:
        start = time.perf_counter()
        sweep(name, not options.no_tuning, log)
        options.output.write_text(json.dumps(log))
        print(f"{name} took {time.perf_counter() - start:.1f} s", flush=True)
    values, start = np.ones(UPLOAD_BYTES, np.uint8), time.perf_counter()
    get_backend("cuda").upload(values, lasting=True)
    print(f"upload: {values.nbytes / (time.perf_counter() - start) / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()

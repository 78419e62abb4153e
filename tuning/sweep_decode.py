"""Time a decoder's whole step under each candidate schedule: `python -m tuning.sweep_decode [SHAPE ...]`.

The kernels of a step overlap, so none has a time of its own. What is printed for each is what the step saves without
it, for each layer. Schedules are tried for one kind of op at a time, keeping the best. Every timing goes to `--output`.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from warpnet.core.decoder_ops import CachedAttention, Project, Sample

from tuning.synthetic_network import SHAPES, RandomDecoder, entries
from warpnet.backends import get_backend
from warpnet.backends.cuda import lowering as lower
from warpnet.backends.cuda.launch import Launch
from warpnet.backends.cuda.ops import attention as choose_attention
from warpnet.backends.cuda.ops import decode_attention as choose_decode
from warpnet.backends.cuda.ops import tokens as lower_decoder
from warpnet.backends.cuda.ops.linear import lower as lower_quantized
from warpnet.backends.cuda.ops.linear import project as choose_project
from warpnet.backends.cuda.runtime.replayer import arena_of
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.program import record
from warpnet.core.step import Entry, Sampling, pack_step

SECONDS = 0.012  # for each timing, or two steps if they take longer
SHORT, LONG, PROMPT, BATCH = 200, 8192, 2048, 64
RUNNER_STEPS, UPLOAD_BYTES = 40, 1 << 29
_CHOOSERS = {"choose_project": lower_decoder, "choose_decode": lower_decoder, "choose_attention": lower}
_CHOOSERS["choose_packed"] = lower_quantized
_PROJECTIONS = ("qkv", "out", "up", "down")
_SWITCHES = ("early", "rehearse", "evict_first", "bulk")


class Step:
    """One step's graph, built anew for each set of choices."""

    def __init__(self, model: RandomDecoder, step: list[Entry], label: str, log: list[Any]) -> None:
        self.label, self.chosen = label, {}
        self.usual: dict[str, tuple[Any, Any]] = {}  # for each role, the last problem and the plan chosen for it
        self._backend, self._log, self._layers = model.backend, log, model.shape.layers
        capacity, self._packed = pack_step(step, padded=True)
        inputs = [(self._packed.shape, "int32")]
        self._program = record(lambda packed: [model.step(capacity, packed)], self._backend, inputs)
        names = iter([*_PROJECTIONS * self._layers, "head"])
        kinds = {CachedAttention: "attention", Sample: "sample"}
        self._roles = [next(names) if type(op) is Project else kinds.get(type(op)) for op, _ in self._program.steps]
        self._arena, self._arena_bytes = None, 0

    def _lower(self, chosen: Mapping[str, Any]) -> list[tuple[str | None, Launch]]:
        lowering, roles = lower_quantized.QuantizedLowering(self._backend.target, in_graph=True), []

        def chooser(usual: Callable[..., Any]) -> Callable[..., Any]:
            def choose(problem: Any, target: Any) -> Any:
                self.usual[role] = problem, usual(problem, target)
                return self.usual[role][1] and chosen.get(role, self.usual[role][1])

            return choose

        with ExitStack() as patches:
            for name, home in _CHOOSERS.items():
                patches.enter_context(mock.patch.object(home, name, chooser(getattr(home, name))))
            for role, (op, result) in zip(self._roles, self._program.steps, strict=True):
                lowering.add(op, result)
                roles += [role] * (len(lowering.launches) - len(roles))
        return list(zip(roles, lowering.launches, strict=True))

    def time(self, chosen: Mapping[str, Any] = {}, without: str = "", off: str = "", dependent: bool = True) -> float:
        """Microseconds, with these plans for some roles, one role left out, or one switch of the params turned off."""
        gpu, program, lowered = self._backend.gpu, self._program, self._lower({**self.chosen, **chosen})
        arena = arena_of(program, [launch for _, launch in lowered])
        with gpu.active():
            if arena.nbytes > self._arena_bytes:
                self._arena, self._arena_bytes = gpu.allocate(2 * arena.nbytes, lasting=True), 2 * arena.nbytes
            stream, placed = gpu.current_stream(), arena.at(self._arena.address)
            gpu.copy(self._arena.address, self._packed.ctypes.data, self._packed.nbytes, stream)
            bound = [launch.bind(placed) for role, launch in lowered if role != without]
            bound = [(kernel, {name: params[name] for name in params if name != off}) for kernel, params in bound]
            launch = gpu.graph(bound, dependent and self._backend.target.dependent_launch)

            def seconds(count: int) -> float:
                start = time.perf_counter()
                for _ in range(count):
                    launch(stream.ptr)
                gpu.wait(stream)
                return (time.perf_counter() - start) / count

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
        listed = (
            f"{plan and plan[-4:] if role != 'attention' else plan[:4]} {times[plan]:.1f}"
            for plan in (usual, *ranked[:3])
        )
        print(f"  {role}: usual {'; '.join(listed)}".replace(", ", ","), flush=True)

    def tune_projections(self) -> None:
        """Plans print as blocks, tile columns, chunk and stages."""
        target = self._backend.target
        sms = target.multiprocessors
        options = [(rows, size << 10, sms) for rows, size in product((8, 16, 32), (16, 32, 48))]
        options += [(8, 8 << 10, sms), (32, 48 << 10, sms // 2), (16, 32 << 10, sms, 226 << 10)]
        options += [(16, 24 << 10, 2 * sms, 56 << 10), (8, 16 << 10, sms, 74 << 10)]
        for role in (*_PROJECTIONS, "head"):
            plans = (choose_project.schedule(self.usual[role][0], target, *option) for option in options)
            self.tune(role, filter(None, plans))

    def tune_attention(self) -> None:
        """Decoding plans print as head size, warps, splits and least slices."""
        (problem, usual), target = self.usual["attention"], self._backend.target
        if isinstance(problem, choose_attention.Attend):
            plans = [tile for tile in choose_attention.attention_tiles(problem, target) if tile.size == usual.size]
            return self.tune("attention", (tile for tile in plans if "mma" in tile.family))
        splits = {usual.splits, 2 * usual.splits, max(usual.splits // 2, 1)}
        shapes = [plan for plan in choose_decode.decode_plans(problem, target) if plan.splits == 1 and plan.warps != 5]
        self.tune("attention", (plan._replace(splits=count) for plan in shapes for count in splits))


def through_the_runner(model: RandomDecoder, sampling: Sampling, steps: int) -> str:
    """Tokens a second with two steps in flight, and the host's time for each submission."""
    runner = model.backend.runner(model.step, ordered=True)
    step, submitting = pack_step(entries(1, SHORT, sampling=sampling), padded=True), 0.0
    for pending in [runner.submit(*step), runner.submit(*step)]:
        pending.result()
    start, pending = time.perf_counter(), runner.submit(*step)
    for _ in range(steps - 1):
        before = time.perf_counter()
        earlier, pending = pending, runner.submit(*step)
        submitting += time.perf_counter() - before
        earlier.result()
    token = pending.result()[0]
    rate = steps / (time.perf_counter() - start)
    return f"{rate:.0f} tokens/s (submit {1e6 * submitting / (steps - 1):.1f} us, token {token})"


def sweep(name: str, tune: bool, log: list[Any]) -> None:
    pages = max(BATCH * -(-SHORT // PAGE_TOKENS), -(-LONG // PAGE_TOKENS))
    model = RandomDecoder(get_backend("cuda"), SHAPES[name], pages)

    def step(batch: int, length: int, new: int = 1) -> Step:
        return Step(model, entries(batch, length, new), f"{name} {batch} x {length}" + " prefill" * (new > 1), log)

    samplings = {"greedy": Sampling(), "top-k": Sampling(0.7, 50, 0.9, penalty=1.1), "top-p": Sampling(0.7, top_p=0.9)}
    rates = (f"{label} {through_the_runner(model, rule, RUNNER_STEPS)}" for label, rule in samplings.items())
    print(f"\n{name}: {', '.join(rates)}", flush=True)
    (single := step(1, SHORT)).report()
    single.switches()
    if tune:
        single.tune_projections()
        single.tune_attention()
        single.report()
    for other in (step(1, LONG), step(BATCH, SHORT), step(1, PROMPT, PROMPT)):
        other.report()
        if tune:
            other.tune_attention()
    for batch in (2, 4, 8, 16):
        few = step(batch, SHORT)
        as_gemms = few.time(dict.fromkeys((*_PROJECTIONS, "head")))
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

"""Times plans where they run: in an encoder's graph, with cold code and weights, folded norms and dependent launch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import warpnet as wn
from benchmarks.harness import timing
from warpnet.backends import get_backend
from warpnet.backends.cuda import lowering as lower
from warpnet.backends.cuda.ops.attention import Attend
from warpnet.backends.cuda.ops.linear.fold import NormFolder
from warpnet.backends.cuda.ops.rows import Rows
from warpnet.backends.cuda.runtime.replayer import compile_program
from warpnet.core.operands import Heads, Norm, Sequences
from warpnet.core.program import Program, record
from warpnet.models.layers import Block, Encoder, Projection

_LAYERS = 5


class Shape(NamedTuple):
    """An encoder and its batch."""

    width: int
    inner: int
    head_size: int
    sequences: int
    length: int
    norm_first: bool = False
    gated: bool = False
    folded: bool = True


def program(shape: Shape) -> Program:
    """A few layers with random weights, before their norms are folded."""

    def random(*size: int, mean: float = 0, deviation: float = 0.1) -> wn.Tensor:
        return wn.from_dlpack(torch.empty(size, dtype=torch.float16, device="cuda").normal_(mean, deviation))

    def layer(rows: int, columns: int, *fused: Any) -> Projection:
        return Projection(random(rows, columns, deviation=0.02), random(rows), *fused)

    def norm() -> Norm:
        return Norm("layer", 1e-5, *([] if shape.norm_first else [random(width, mean=1), random(width)]))

    def block() -> Block:
        heads, up = width // shape.head_size, layer(inner << shape.gated, width, "gelu", shape.gated)
        attention = Heads(heads, heads, shape.head_size), layer(3 * width, width), layer(width, width), norm()
        return Block(*attention, up, layer(width, inner), norm())

    width, inner = shape[:2]
    encoder = Encoder(tuple(block() for _ in range(_LAYERS)), norm() if shape.norm_first else None)
    inputs = [((shape.sequences * shape.length, width), "float16")]
    return record(lambda x: [encoder(x, Sequences(shape.sequences))], get_backend("cuda"), inputs)


@cache
def _arena() -> torch.Tensor:
    return torch.randn(2**29, dtype=torch.float16, device="cuda")  # its start is every program's input


def graph(program: Program, plans: Mapping[Any, Any]) -> tuple[Callable[[], None], list[Any]]:
    """A replay of `program` with these plans for these problems, and the problem of each launch that has one."""
    backend, chosen = get_backend("cuda"), []

    def chooser(usual: Callable[..., Any]) -> Callable[..., Any]:
        def choose(problem: Any, target: Any) -> Any:
            chosen.append((problem, plans.get(problem) or usual(problem, target)))
            return chosen[-1][1]

        return choose

    names = ("choose_gemm", "choose_attention", "choose_rows")
    with mock.patch.multiple(lower, **{name: chooser(getattr(lower, name)) for name in names}):
        launches, arena = compile_program(program, backend.target)
    assert len(chosen) == len(launches)
    assert arena.nbytes <= _arena().nbytes
    placed = arena.at(_arena().data_ptr())
    replay = backend.gpu.graph([launch.bind(placed) for launch in launches], True)
    return lambda: replay(0), [problem for problem, _ in chosen]


def times(shape: Shape, rivals: Callable[[Any], Sequence[Any]]) -> Iterator[tuple[Any, dict[Any, float]]]:
    """The microseconds of each of a layer's problems under each of its `rivals`.

    A plan also speeds or slows the launches that it overlaps, so its time is the usual plan's plus what it adds to the
    whole graph's.
    """
    encoder = NormFolder().fold(program(shape)) if shape.folded else program(shape)
    usual, problems = graph(encoder, {})
    # Take the second layer, since the first has no folded norm.
    _, first, third, *_ = (index - 1 for index, problem in enumerate(problems) if isinstance(problem, Attend))
    layer = {problems[index]: index for index in range(first, third) if not isinstance(problems[index], Rows)}
    gaps = timing.launch_times([usual] * 3, len(problems))[-1]
    for problem, index in layer.items():
        if plans := rivals(problem):
            usual_time, *others = timing.replay_times([usual, *(graph(encoder, {problem: plan})[0] for plan in plans)])
            added = (np.array(others) - usual_time) / problems.count(problem)
            yield problem, dict(zip(plans, (max(gaps[index], -2 * added.min()) + added).round(2).tolist(), strict=True))


def log_uniform(draw: Any, low: int, high: int) -> int:
    """A whole number between these, as likely in one doubling as in another."""
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))

"""Softmax and the norms, against eager and compiled PyTorch and as a share of the card's copy bandwidth."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.nn import functional

import warpnet as wn
from benchmarks.harness import operands, shapes, timing
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.peers.torch_compile import compile_for

_COPY_BYTES = 2**30


class _Op(NamedTuple):
    """Both forms take `matrices` tensors of rows, then `vectors` as long as one row."""

    matrices: int
    vectors: int
    warpnet: Callable[..., wn.Tensor]
    pytorch: Callable[..., torch.Tensor]

    def sizes(self, shape: shapes.Rows) -> list[tuple[int, ...]]:
        return [tuple(shape)] * self.matrices + [(shape.width,)] * self.vectors


_OPS = {
    "Softmax": _Op(1, 0, wn.ops.softmax, lambda x: torch.softmax(x, -1)),
    "LayerNorm": _Op(1, 2, wn.ops.layer_norm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b)),
    "RMSNorm": _Op(1, 1, wn.ops.rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6)),
    "LayerNorm + residual": _Op(
        2,
        2,
        lambda x, r, w, b: wn.ops.layer_norm(x, w, b, residual=r),
        lambda x, r, w, b: functional.layer_norm(x + r, w.shape, w, b),
    ),
    "RMSNorm + residual": _Op(
        2,
        1,
        lambda x, r, w: wn.ops.rms_norm(x, w, residual=r),
        lambda x, r, w: functional.rms_norm(x + r, w.shape, w, 1e-6),
    ),
}


def cases(setup: Setup) -> list[Case]:
    """Softmax and LayerNorm against PyTorch, then every row kernel against a copy."""
    against_pytorch = [
        Case(name, str(shape), partial(_against_pytorch, name, shape), partial(_compiled, name, shape), process=name)
        for name, listed in {"Softmax": shapes.SOFTMAX, "LayerNorm": shapes.LAYER_NORM}.items()
        for shape in listed
    ]
    group = "Row kernels up to width 8192"
    against_copy = [
        Case(group, f"{name}, {shape}", partial(_measure, name, shape, {}), operands.start, process="LayerNorm")
        for name in _OPS
        for shape in shapes.BANDWIDTH
    ]
    odd_widths = [
        Case(
            "LayerNorm at odd widths",
            str(shape),
            partial(_measure, "LayerNorm", shape, {}),
            operands.start,
            process="LayerNorm",
        )
        for shape in shapes.ODD_WIDTHS
    ]
    return against_pytorch + against_copy + odd_widths


@cache
def _compiled(name: str, shape: shapes.Rows) -> Callable[..., torch.Tensor]:
    op = _OPS[name]
    example = (torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in op.sizes(shape))
    compiled = compile_for(op.pytorch, *example)
    operands.start()
    return compiled


@cache
def _copy_bytes_per_microsecond() -> float:
    """Bytes read plus bytes written by a large device-to-device copy."""
    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    return 2 * _COPY_BYTES / timing.device_times({"copy": lambda: target.copy_(source)})["copy"]


def _against_pytorch(name: str, shape: shapes.Rows) -> Figures:
    return _measure(name, shape, {"eager": _OPS[name].pytorch, "compiled": _compiled(name, shape)})


def _measure(name: str, shape: shapes.Rows, peers: dict[str, Callable[..., torch.Tensor]]) -> Figures:
    op = _OPS[name]
    times = operands.Operands(*op.sizes(shape)).race(op.warpnet, op.pytorch, peers)
    moved = 2 * math.prod(shape) * (op.matrices + 1)
    times["copy bandwidth"] = moved / _copy_bytes_per_microsecond()
    return compare("µs", times, f"{moved / times[WARPNET] / 1e6:.2f} TB/s", better_of=tuple(peers))

"""Attention against cuDNN and FlashAttention-2, both through PyTorch and on the same memory."""

import contextlib
from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpnet as wn
from benchmarks.harness import operands, shapes
from benchmarks.harness.cases import Case, Figures, Setup, compare_flops

CUDNN, FLASH = "cuDNN", "FlashAttention-2"
_BACKENDS = {CUDNN: SDPBackend.CUDNN_ATTENTION, FLASH: SDPBackend.FLASH_ATTENTION}


def cases(setup: Setup) -> list[Case]:
    """The main shapes, then other models'."""
    groups = {"Attention": shapes.ATTENTION, "Attention, other models' shapes": shapes.OTHER_ATTENTION}
    return [
        Case(group, str(shape), partial(measure, shape, (CUDNN, FLASH)), partial(plan, shape))
        for group, listed in groups.items()
        for shape in listed
    ]


def measure(shape: shapes.Attention, peers: Sequence[str]) -> Figures:
    """Time attention against the named peers."""
    times = operands.Operands(*_sizes(shape)).race(
        partial(wn.ops.attention, causal=shape.causal),
        partial(_reference, shape),
        {peer: partial(_sdpa, peer, shape) for peer in peers},
    )
    return compare_flops(times, shape.flops)


def _sizes(shape: shapes.Attention) -> list[tuple[int, ...]]:
    return [(shape.batch, shape.length, heads, shape.size) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]


def plan(shape: shapes.Attention) -> None:
    """cuDNN compiles a kernel for each new shape. If it refuses one, the measurement says so."""
    operands.start()
    with contextlib.suppress(RuntimeError):
        _sdpa(CUDNN, shape, *(torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in _sizes(shape)))


def _sdpa(peer: str, shape: shapes.Attention, *qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    with sdpa_kernel(_BACKENDS[peer]):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
        )


def _reference(shape: shapes.Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The plain formula, one head at a time so that the scores fit in memory."""
    out = torch.empty_like(q)
    future = torch.ones(shape.length, shape.length, dtype=torch.bool, device=q.device).triu(1)
    for head in range(shape.heads):
        shared = head * shape.kv_heads // shape.heads
        scores = (q[:, :, head] * shape.size**-0.5) @ k[:, :, shared].mT
        if shape.causal:
            scores.masked_fill_(future, -torch.inf)
        out[:, :, head] = scores.softmax(-1) @ v[:, :, shared]
    return out

"""Tuned PyTorch for decoders: transformers' modules, a static cache, coordinate-descent tuning and one graph a step.

The step is compiled in three pieces: what comes before the blocks, one block, and what follows them. Every block
runs the same code, so a deep model compiles as fast as a shallow one, and its kernels are tuned once. A block ends
in a matrix product that takes in the residual sum, so no fusion is lost between blocks. The graph holds them all.
"""

import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.harness.processes import exclusive

_OPTIONS = {"coordinate_descent_tuning": True, "compile_threads": 1}
_MASKED = -6e4  # finite, so that no attention kernel meets a tile of infinities


@dataclass
class _StaticCache:
    """One block's keys and values. Unlike transformers' own, it spends no kernel on a count of tokens in each block."""

    keys: torch.Tensor
    values: torch.Tensor
    positions: torch.Tensor

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        return self.keys.index_copy_(2, self.positions, keys), self.values.index_copy_(2, self.positions, values)


def _begin(body: Any, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    hidden = body.get_input_embeddings()(tokens[positions][None])
    visible = torch.arange(len(tokens), device=tokens.device) <= positions[:, None]
    shared = {"attention_mask": torch.where(visible, 0.0, _MASKED).to(hidden.dtype)[None, None]}
    if hasattr(body, "wpe"):
        return hidden + body.wpe(positions), shared
    return hidden, {**shared, "position_embeddings": body.rotary_emb(hidden, positions[None])}


def _block(block: Any, hidden: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    return block(hidden, **arguments)


def _end(norm: Any, head: Any, hidden: torch.Tensor, tokens: torch.Tensor, position: torch.Tensor) -> None:
    tokens.index_copy_(0, position.add_(1), head(norm(hidden[:, -1])).argmax(-1))


def record(step: Callable[[], None]) -> Callable[[], None]:
    """`step` as a CUDA graph."""
    graph, recording = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(recording):
        step()  # cuBLAS and cuDNN set themselves up for each stream
    with torch.cuda.graph(graph, stream=recording, capture_error_mode="thread_local"):
        step()
    return graph.replay


class TunedDecoder:
    """Greedy decoding of one sequence up to `length` tokens by a GPT-2 or Llama `model`, compiled and tuned at once.

    Processes compile side by side, but time their candidate kernels one at a time, while they hold `lock`.
    """

    def __init__(self, model: Any, length: int, lock: Path) -> None:
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        config, body, self._head = model.config, model.base_model, model.lm_head
        self._body, heads = body, config.num_attention_heads
        self._blocks, self._norm = (body.h, body.ln_f) if hasattr(body, "wpe") else (body.layers, body.norm)
        for module in self._blocks.modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = 0  # or Dynamo would compile each block anew
        renamed = "cache" in inspect.signature(self._blocks[0].forward).parameters  # by later releases of transformers
        self._cache_name = "cache" if renamed else "past_key_values"
        size = 1, getattr(config, "num_key_value_heads", heads), length, config.hidden_size // heads
        zeros = partial(torch.zeros, device=model.device)
        self._caches = [(zeros(size, dtype=model.dtype), zeros(size, dtype=model.dtype)) for _ in self._blocks]
        self._tokens, self._position = zeros(length, dtype=torch.int64), zeros(1, dtype=torch.int64)
        pieces = (torch.compile(it, fullgraph=True, dynamic=False, options=_OPTIONS) for it in (_begin, _block, _end))
        self._step: Callable[[], None] = partial(self._run, self._position, *pieces)
        with mock.patch.object(CachingAutotuner, "bench", exclusive(lock)(CachingAutotuner.bench)):
            self._step()

    def capture(self) -> None:
        """Record the step."""
        self._position.zero_()
        self._step = record(self._step)

    def generate(self, prompt: Sequence[int]) -> tuple[list[int], float]:
        """The prompt with its reply, and the seconds that each token took after the first."""
        steps = len(self._tokens) - len(prompt) - 1
        self._tokens[: len(prompt)] = torch.tensor(prompt)
        self._position.fill_(len(prompt) - 1)
        self._run(torch.arange(len(prompt), device=self._tokens.device), _begin, _block, _end)
        self._position.item()  # waits for the first token
        before = time.perf_counter()
        for _ in range(steps):
            self._step()
        tokens = self._tokens.tolist()
        return tokens, (time.perf_counter() - before) / steps

    def _run(self, positions: torch.Tensor, begin: Any, block: Any, end: Any) -> None:
        hidden, shared = begin(self._body, self._tokens, positions)
        for module, cache in zip(self._blocks, self._caches, strict=True):
            hidden = block(module, hidden, {self._cache_name: _StaticCache(*cache, positions), **shared})
        end(self._norm, self._head, hidden, self._tokens, self._position)

"""`torch.compile` in two steps, so that many peers can compile at once and still tune themselves on a quiet GPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


class _CompiledError(Exception):
    """Raised in place of running the kernels, to end the first call as soon as they are compiled."""


def compile_for(function: Callable[..., torch.Tensor], *example: torch.Tensor) -> Callable[..., torch.Tensor]:
    """`function` compiled by Inductor for these exact shapes, but not yet run.

    Inductor picks its kernels' block sizes by timing them in the first real call. A graph break or Dynamo's limit on
    recompiling is an error, so the result never runs eagerly.
    """
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config as inductor_config
    from torch._inductor.compile_fx import compile_fx

    dynamo_config.recompile_limit = 64
    inductor_config.compile_threads = 1  # the other cores are compiling the other peers
    compile_only = True

    def inductor(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        kernels = compile_fx(graph, inputs)

        def run(*arguments: torch.Tensor) -> Any:
            if compile_only:
                raise _CompiledError
            return kernels(*arguments)

        return run

    compiled: Callable[..., torch.Tensor] = torch.compile(function, backend=inductor, fullgraph=True, dynamic=False)
    with contextlib.suppress(_CompiledError):
        compiled(*example)
        raise RuntimeError("torch.compile ran the function without compiling it; is Dynamo disabled?")
    compile_only = False
    return compiled

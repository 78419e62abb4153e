"""WarpNet in this process."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.load.engine import Reply, Request, wait_until

_CALLERS = 256  # several times the requests that are in flight at once


class WarpNetEngine:
    """`generate` and `generate_batch`, on a checkpoint without a tokenizer."""

    def __init__(self, folder: Path, device: str, **options: Any) -> None:
        import warpnet as wn

        model = wn.load(folder, device, **options)
        self._generate = partial(model.generate, temperature=0, ignore_eos=True)
        self._generate_batch = partial(model.generate_batch, temperature=0, ignore_eos=True)

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Reply]:
        replies = self._generate_batch(prompts, max_new_tokens=new_tokens)
        return [Reply(reply.token_ids, reply.reused_tokens) for reply in replies]

    def serve(self, requests: Sequence[Request]) -> list[Reply]:
        """A caller sleeps from its request to its last token, so only the engine's thread runs for each token.

        `stream` would need no threads, but it would detokenise between steps, which vLLM is spared.
        """
        with ThreadPoolExecutor(_CALLERS) as callers:
            return list(callers.map(self._call, requests))

    def close(self) -> None:
        """The model goes with this process."""

    def _call(self, request: Request) -> Reply:
        wait_until(request.due)
        began = time.monotonic()
        reply = self._generate(request.prompt, max_new_tokens=request.new_tokens)
        return Reply(reply.token_ids, reply.reused_tokens, began + reply.first_token_seconds, began + reply.seconds)

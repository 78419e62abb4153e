"""vLLM with its defaults. Its scheduler and worker run in a child process, as they do for its users."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.load.engine import Reply, Request, wait_until

_ENVIRONMENT = {
    # Keep it off the network.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    # Greedy decoding in bfloat16 uses neither, and they need not be installed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "TQDM_DISABLE": "1",
}


class VllmEngine:
    """vLLM's `LLM` class, without a tokenizer."""

    def __init__(self, folder: Path, device: str) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from vllm import LLM

        self._llm = LLM(str(folder), skip_tokenizer_init=True)

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Reply]:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self._llm.generate(inputs, _greedy(new_tokens), use_tqdm=False)
        return [Reply(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs]

    def serve(self, requests: Sequence[Request]) -> list[Reply]:
        """One thread sends, while this one receives. `step` blocks, so a single thread would send late."""
        token_ids: list[list[int]] = [[] for _ in requests]
        first_token_at: dict[int, float] = {}
        replies: dict[int, Reply] = {}
        with ThreadPoolExecutor(1) as sender:
            sending = sender.submit(self._send, requests)
            while len(replies) < len(requests):
                outputs = self._llm.llm_engine.step()
                now = time.monotonic()
                for output in outputs:
                    index = int(output.request_id)
                    token_ids[index] += output.outputs[0].token_ids
                    first_token_at.setdefault(index, now)
                    if output.finished:
                        replies[index] = Reply(token_ids[index], output.num_cached_tokens, first_token_at[index], now)
                if sending.done():
                    sending.result()  # raises what the sender raised
        return [replies[index] for index in range(len(requests))]

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _send(self, requests: Sequence[Request]) -> None:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        for index, request in enumerate(requests):
            sampling = _greedy(request.new_tokens, output_kind=RequestOutputKind.DELTA)
            wait_until(request.due)
            self._llm.llm_engine.add_request(str(index), tokens_input(request.prompt), sampling)


def _greedy(new_tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)

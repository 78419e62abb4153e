"""`warpnet serve` in a process of its own, through streamed completions."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.checkpoints import word_tokenizer
from benchmarks.load.engine import Reply, Request
from benchmarks.serving import loopback

_LIFETIME_S = 300  # of a server whose client was killed
_HAS_TEXT = re.compile(rb'"text": ?"[^"]')


class ServedEngine:
    """The checkpoint must have the word tokenizer, whose texts give back their token ids."""

    def __init__(self, folder: Path, device: str) -> None:
        self._cleanup = ExitStack()
        self._port = self._cleanup.enter_context(loopback.serving({"decoder": folder}, device, _LIFETIME_S))

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Reply]:
        return self.serve([Request(prompt, new_tokens) for prompt in prompts])

    def serve(self, requests: Sequence[Request]) -> list[Reply]:
        """Each request opens a connection. Its times are those at which the client has read the text."""

        async def send_all() -> list[Reply]:
            return await asyncio.gather(*map(self._complete, requests))

        return asyncio.run(send_all())

    def close(self) -> None:
        self._cleanup.close()

    async def _complete(self, request: Request) -> Reply:
        await asyncio.sleep(request.due - time.monotonic())
        body = {"prompt": request.prompt, "max_tokens": request.new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        connection = loopback.Connection(self._port)
        status, pieces = await connection.ask_timed(loopback.request("/v1/completions", body))
        connection.close()
        stream = b"".join(piece for _, piece in pieces)
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {json.loads(stream)['error']['message']}")
        *chunks, totals = loopback.events(stream)
        token_ids = word_tokenizer.token_ids("".join(chunk["choices"][0]["text"] for chunk in chunks))
        with_text = [moment for moment, piece in pieces if _HAS_TEXT.search(piece)]
        return Reply(token_ids, totals["usage"]["prompt_tokens_details"]["cached_tokens"], with_text[0], with_text[-1])

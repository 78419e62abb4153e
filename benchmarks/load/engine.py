"""What a workload asks of an engine. Decoding is greedy, from token ids to token ids, and goes on past any EOS."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Request(NamedTuple):
    """A prompt that is to be sent at `due`. All times here are by `time.monotonic`."""

    prompt: list[int]
    new_tokens: int
    due: float = 0.0


class Reply(NamedTuple):
    """The new tokens, how many of the prompt's were found in a cache, and when the first and the last came."""

    token_ids: list[int]
    cached_tokens: int
    first_token_at: float = 0.0
    last_token_at: float = 0.0


class Engine(Protocol):
    """Made from a checkpoint's folder and a device. It imports its library only then, since that is timed."""

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Reply]:
        """Continue all the prompts in one call. The replies need no times."""

    def serve(self, requests: Sequence[Request]) -> list[Reply]:
        """Send each request when it is due, without waiting for the replies to earlier ones."""

    def close(self) -> None:
        """End any other process that holds the model."""


def wait_until(moment: float) -> None:
    """Sleep until this `time.monotonic()`."""
    time.sleep(max(moment - time.monotonic(), 0))

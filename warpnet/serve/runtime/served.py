"""A model under its name: its bounded queue, and its moves between devices."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warpnet.serve.errors import ApiError
from warpnet.serve.runtime.instance import Instance

_DRAIN_SECONDS = 0.05


class ServedModel:
    """Use it only from the event loop."""

    def __init__(self, name: str, instance: Instance, max_queue: int) -> None:
        self.name = name
        self.instance = instance
        self.max_queue = max_queue
        self.created = int(time.time())
        self.held = 0
        """The places in the queue that are taken."""
        self.moving_to: str | None = None
        self._leaving: list[Instance] = []  # those that a move has replaced, until their requests have ended
        self._earlier = Counter[str]()  # the totals of instances that have gone
        self._earlier.subtract(_totals(instance))  # so that the warm-up is not counted

    @contextmanager
    def admit(self, sequences: int = 1) -> Iterator[Instance]:
        """Hold places in the queue, and an instance that stays loaded until the block ends.

        Each sequence takes a place, up to half of the queue, so that one request cannot shut the others out.
        """
        places = min(sequences, max(1, self.max_queue // 2))
        if self.held + places > self.max_queue:
            message = f"{self.name} holds {self.held:,} requests and has room for {self.max_queue:,}; try again shortly"
            raise ApiError(429, "queue_full", message)
        instance = self.instance
        self.held += places
        instance.users += 1
        try:
            yield instance
        finally:
            self.held -= places
            instance.users -= 1

    def describe(self) -> dict[str, Any]:
        """Its entry in `/v1/models`."""
        model = self.instance.model
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "warpnet",
            "tasks": self.instance.tasks,
            "takes_images": model.takes_images,
            "dtype": model.dtype,
            "quantize": model.quantize,
            "device": model.device,
            "moving_to": self.moving_to,
            "max_tokens": self.instance.max_tokens,
        }

    def gauges(self) -> Counter[str]:
        """What is running, waiting and cached now."""
        found = Counter[str]()
        for instance in (self.instance, *self._leaving):
            engine, batcher = instance.counters(), instance.batcher
            found.update(running=engine.running + batcher.running, waiting=engine.waiting + batcher.waiting)
            found.update(cache_pages=engine.held_pages, cache_bytes=engine.cache_bytes)
        return found

    def totals(self) -> Counter[str]:
        """The work done so far, on every device that the model has been on."""
        found = self._earlier.copy()
        for instance in (self.instance, *self._leaving):
            found.update(_totals(instance))
        return found

    async def move(self, device: str) -> None:
        """Load a second instance, send new requests to it, and drop the first when its last request has ended."""
        if self.moving_to:
            raise ApiError(409, "already_moving", f"{self.name} is on its way to {self.moving_to}; wait for that")
        old = self.instance
        if device == old.model.device:
            return
        self.moving_to = device
        try:
            self.instance = await asyncio.to_thread(old.on, device)
            self._earlier.subtract(_totals(self.instance))
            self._leaving.append(old)
            while old.users:
                await asyncio.sleep(_DRAIN_SECONDS)
            self._earlier.update(_totals(self._leaving.pop()))
            await asyncio.to_thread(old.close)
        finally:
            self.moving_to = None


def _totals(instance: Instance) -> dict[str, int]:
    engine = instance.counters()
    return {
        "batches": engine.steps + instance.batcher.batches,
        "generated_tokens": engine.generated_tokens,
        "drafted_tokens": engine.drafted_tokens,
        "accepted_tokens": engine.accepted_tokens,
    }

"""The encoder's side of a speech model: windows of audio, encoded into the slots that requests then attend to.

A caller holds a slot for as long as it likes, so that several requests can read one window. The encoder runs in the
caller's thread, beside the engine's steps.
"""

import threading
from collections.abc import Iterable
from contextvars import copy_context
from functools import cache, partial
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

import numpy as np

from warpnet.core import dtypes
from warpnet.core.backend import Backend, Pending
from warpnet.core.dtypes import Array
from warpnet.core.ops.cross_attention import StoreEncoded
from warpnet.core.ops.speech import Marks
from warpnet.core.program import Program, record
from warpnet.core.tap import TAP
from warpnet.core.tensor import Tensor
from warpnet.errors import OutOfMemoryError
from warpnet.models.speech import AudioEncoder, SpeechNetwork

_MOST_SLOTS = 256
_ARENAS = 4  # two batches are in flight, and each keeps the smaller arenas that it has outgrown


class Window(NamedTuple):
    """Samples, which are padded with silence, and how many frames of their spectrogram are kept."""

    samples: Array
    frames: int


def _encode(encoder: AudioEncoder, pool: Tensor, _: None, samples: Tensor, frames: Tensor, slots: Tensor) -> Tensor:
    for layer, kv in enumerate(encoder(samples, frames)):
        StoreEncoded(kv, pool, slots, layer).run_all()
    return slots  # a runner waits for an output


def _record(encoder: AudioEncoder, windows: int) -> Program:
    """The pass without its stores, so that a profile can run it again."""
    inputs = [((windows, encoder.window_samples), "float32"), ((windows,), "int32")]
    return record(lambda *tensors: list(encoder(*tensors)), encoder.positions._backend, inputs)


class Hearing:
    """The slots and the encoder's scratch take about half of `most_bytes`, or of the free memory. Any thread may call.

    `suppressed` and `marks` are those of `TranscriptRules`.
    """

    def __init__(
        self, network: SpeechNetwork, backend: Backend, suppressed: Array, marks: Marks, most_bytes: int | None
    ) -> None:
        encoder, dtype = network.encoder, network.encoder.positions.dtype
        self.suppressed, self.marks = backend.upload(suppressed, lasting=True), marks
        self._window_samples, self._slot_bytes = encoder.window_samples, dtypes.nbytes(encoder.slot_shape, dtype)
        room = min(backend.committable_bytes(), backend.reservable_bytes(), most_bytes or 1 << 62) // 2
        window_scratch = _ARENAS * encoder.scratch_bytes
        fitting = min(backend.traits.batch_tokens // encoder.positions.shape[0], room // (2 * window_scratch))
        self._batch = _power_of_two_within(max(fitting, 1))
        capacity = min(max((room - self._batch * window_scratch) // self._slot_bytes, 1), _MOST_SLOTS)
        self.most_bytes = capacity * self._slot_bytes + self._batch * window_scratch
        if most_bytes is not None and self.most_bytes >= most_bytes:
            raise OutOfMemoryError(
                f"hearing one window of audio takes {self.most_bytes:,} bytes, but max_memory leaves {most_bytes:,} "
                "beside the weights; raise it"
            )
        self._reservation = backend.reserve((capacity, *encoder.slot_shape), dtype)
        self.pool = self._reservation.tensor
        self._runner = backend.runner(partial(_encode, encoder, self.pool))
        self._recorded = cache(partial(_record, encoder))
        self._free, self._waiting = list(range(capacity)), 0  # a heap, so that only the lowest slots get memory
        self._changed = threading.Condition()

    def take(self, *, wait: bool) -> int | None:
        """A slot, or None if none can be spared. Only a caller that holds none may `wait`, or two could deadlock."""
        with self._changed:
            if self._waiting and not wait:
                return None
            while not self._has_room():
                if not wait:
                    return None
                self._waiting += 1
                try:
                    self._changed.wait()
                finally:
                    self._waiting -= 1
            return heappop(self._free)

    def give_back(self, slot: int) -> None:
        """A request that has been cancelled may still read the slot, which does no harm."""
        with self._changed:
            heappush(self._free, slot)
            self._changed.notify_all()

    def encode(self, windows: Iterable[tuple[int, Window]]) -> None:
        """Fill each slot from its window, and wait until that is done. A batch starts as soon as it has come."""
        coming, started = iter(windows), list[Pending]()
        padded = np.empty((self._batch, self._window_samples), np.float32)
        try:
            while batch := list(islice(coming, self._batch)):
                for row, (_, (samples, _)) in zip(padded, batch, strict=False):
                    row[: len(samples)], row[len(samples) :] = samples, 0
                slots, frames = np.array([(slot, window.frames) for slot, window in batch], np.int32).T.copy()
                start = 0
                while start < len(batch):
                    part = slice(start, start := start + _power_of_two_within(len(batch) - start))
                    started.append(self._submit(padded[part], frames[part], slots[part]))
        finally:  # even after an interrupt, since a slot's next holder must not be overwritten
            for pending in started:
                pending.result()

    def release(self) -> None:
        """Give the slots' memory back, unless one is held."""
        with self._changed:
            if self._is_idle():
                self._reservation.release()

    def _submit(self, samples: Array, frames: Array, slots: Array) -> Pending:
        """A profile hears of the batch as one pass, and not of its ops."""
        if tap := TAP.get():
            inputs = [self.pool._backend.upload(array) for array in (samples.copy(), frames)]
            tap.note_graph(self._recorded(len(slots)), inputs, "audio encoder")
        context = copy_context()
        context.run(TAP.set, None)
        return context.run(self._runner.submit, None, samples, frames, slots)

    def _is_idle(self) -> bool:
        return len(self._free) == self.pool.shape[0]

    def _has_room(self) -> bool:
        """Whether the lowest free slot has memory, or can be given it."""
        try:
            if self._free:
                self._reservation.commit((self._free[0] + 1) * self._slot_bytes)
        except OutOfMemoryError:
            if self._is_idle():
                raise
            return False
        return bool(self._free)


def _power_of_two_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)

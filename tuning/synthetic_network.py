"""Decoders of well-known shapes, with random bfloat16 weights that are made on the GPU and never touch a disk."""

import math
from typing import NamedTuple

import numpy as np

from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.launch import address
from warpnet.core import dtypes
from warpnet.core.operands import Heads, Norm
from warpnet.core.paging import PAGE_TOKENS, Cache, StepCapacity
from warpnet.core.step import Entry, Sampling, unpack_step
from warpnet.core.tensor import Tensor
from warpnet.models.decoder import DecoderBlock, DecoderNetwork
from warpnet.models.layers import Projection


class Shape(NamedTuple):
    """Without `llama`: layer norms, biases, learned positions and no gate, as in GPT-2."""

    layers: int
    width: int
    inner: int
    heads: Heads
    vocab: int
    llama: bool = True


SHAPES = {
    "gpt2": Shape(12, 768, 3072, Heads(12, 12, 64), 50257, llama=False),
    "smollm2": Shape(30, 576, 1536, Heads(9, 3, 64), 49152),
    "1b": Shape(16, 2048, 8192, Heads(32, 8, 64), 128256),
    "8b": Shape(32, 4096, 14336, Heads(32, 8, 128), 128256),
}


class RandomDecoder:
    """A network, and a cache of `pages` pages that is full of random keys and values."""

    def __init__(self, backend: CudaBackend, shape: Shape, pages: int) -> None:
        self.backend, self.shape = backend, shape
        noise = np.random.default_rng(0).standard_normal(1 << 20, np.float32) * shape.width**-0.5
        self._noise = backend.upload(dtypes.convert(noise, "bfloat16"))
        layers, width, inner, heads, vocab, llama = shape
        positions = pages * PAGE_TOKENS

        def block() -> DecoderBlock:
            qkv, out = self._projection(sum(heads.widths), width), self._projection(width, heads.widths[0])
            up = self._projection(inner << llama, width, "silu" if llama else "gelu_tanh", llama)
            return DecoderBlock(self._norm(), qkv, out, self._norm(), up, self._projection(width, inner))

        angles = np.outer(np.arange(positions), 1e4 ** -(np.arange(0, heads.size, 2) / heads.size))
        rotary = backend.upload(np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(np.float32))
        tables = {"rotary_table": rotary} if llama else {"position_table": self._random(positions, width)}
        words, blocks = self._random(vocab, width), tuple(block() for _ in range(layers))
        self.network = DecoderNetwork(
            words, words, heads, blocks, self._norm(), Norm("rms", 1), None, positions, **tables
        )
        stored = backend.reserve((pages, layers, 2, PAGE_TOKENS, heads.widths[1]), "bfloat16")
        stored.commit(stored.tensor.nbytes)
        tokens, latest = (backend.upload(np.zeros(size, np.int32)) for size in ((pages, PAGE_TOKENS), pages))
        self.cache = Cache(self._filled(stored.tensor), tokens, latest)
        with backend.gpu.active():
            backend.gpu.wait(backend.gpu.current_stream())

    def step(self, capacity: StepCapacity, packed: Tensor) -> Tensor:
        ids, positions, histories = unpack_step(capacity, packed)
        return self.network.step(ids, positions, self.cache, histories)

    def _random(self, *shape: int) -> Tensor:
        with self.backend.gpu.active():
            return self._filled(self.backend.empty(shape, "bfloat16", lasting=True))

    def _filled(self, tensor: Tensor) -> Tensor:
        """`tensor`, with the noise repeated by doubling."""
        gpu, start, done = self.backend.gpu, address(tensor), min(tensor.nbytes, self._noise.nbytes)
        with gpu.active():
            gpu.copy(start, address(self._noise), done, gpu.current_stream())
            while done < tensor.nbytes:
                gpu.copy(start + done, start, min(done, tensor.nbytes - done), gpu.current_stream())
                done *= 2
        return tensor

    def _projection(self, n: int, k: int, activation: str | None = None, gated: bool = False) -> Projection:
        return Projection(self._random(n, k), None if self.shape.llama else self._random(n), activation, gated)

    def _norm(self) -> Norm:
        gain = self.backend.upload(dtypes.convert(np.ones(self.shape.width, np.float32), "bfloat16"), lasting=True)
        return Norm("rms", 1e-5, gain) if self.shape.llama else Norm("layer", 1e-5, gain, self._random(gain.size))


def entries(batch: int, length: int, new: int = 1, sampling: Sampling | None = None) -> list[Entry]:
    """A step of `batch` sequences that each end at `length` tokens, of which `new` are new."""
    each = math.ceil(length / PAGE_TOKENS)
    ids = [-1] if new == 1 else [token % 100 for token in range(new)]
    pages = [range(slot * each, (slot + 1) * each) for slot in range(batch)]
    return [Entry(ids, length, pages[slot], slot, sampling or Sampling()) for slot in range(batch)]

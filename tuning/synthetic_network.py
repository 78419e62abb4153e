"""Networks with random weights, which are made on the GPU and never touch a disk."""

from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.launch import address
from warpnet.checkpoint import Config, Weights
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.operands import Heads, WeightFormat
from warpnet.core.paging import PAGE_TOKENS, pages_for
from warpnet.core.program import Program
from warpnet.core.sampling import Sampling
from warpnet.core.tensor import Tensor
from warpnet.engine.cache import CacheLayout, CacheTensors
from warpnet.engine.program import StepProgram
from warpnet.engine.step import Entry, pack, shape_of
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.models.sources import Wanted, WeightSource
from warpnet.quantize.sources import QuantizingSource

_NOISE_SIZE, _DEVIATION = 1 << 20, 0.02
_MAX_TOKENS = 8448  # a little more than the longest sequence that is timed


class Shape(NamedTuple):
    """A decoder of Llama's family, or else of GPT-2's."""

    layers: int
    width: int
    inner: int
    heads: Heads
    vocab: int
    llama: bool = True

    @property
    def config(self) -> Config:
        """What its config.json would hold."""
        values = {
            "model_type": "llama" if self.llama else "gpt2",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size" if self.llama else "n_inner": self.inner,
            "num_attention_heads": self.heads.count,
            "num_key_value_heads": self.heads.kv_count,
            "head_dim": self.heads.size,
            "vocab_size": self.vocab,
            "max_position_embeddings": _MAX_TOKENS,
            "tie_word_embeddings": True,
        }
        return Config(values, "a synthetic decoder")


SHAPES = {
    "gpt2": Shape(12, 768, 3072, Heads(12, 12, 64), 50257, llama=False),
    "smollm2": Shape(30, 576, 1536, Heads(9, 3, 64), 49152),
    "1b": Shape(16, 2048, 8192, Heads(32, 8, 64), 128256),
    "8b": Shape(32, 4096, 14336, Heads(32, 8, 128), 128256),
}


class _NoWeights(Weights):
    """A checkpoint without tensors, which objects to no claim."""

    def __init__(self) -> None:
        self.source, self.prefixed, self._arrays, self._unread = Path("random"), False, {}, set()

    def claim(self, name: str, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(np.float32(0), shape)


class RandomSource(WeightSource):
    """Gives ones for a norm's weight, and noise for every other tensor."""

    backend: CudaBackend

    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(_NoWeights(), backend)
        self._noise: dict[str, Tensor] = {}

    def tensor(self, wanted: Wanted) -> Tensor:
        if len(wanted.shape) == 1 and wanted.name.endswith(".weight"):
            return self.backend.upload(np.ones(wanted.shape, dtypes.NUMPY[wanted.dtype]))
        return self.random(wanted.shape, wanted.dtype)

    def random(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A new tensor of noise, which repeats. It is ready for work on the current stream."""
        if dtype not in self._noise:
            noise = _DEVIATION * np.random.default_rng(0).standard_normal(_NOISE_SIZE, np.float32)
            self._noise[dtype] = self.backend.upload(dtypes.convert(noise, dtype))
        gpu, noise = self.backend.gpu, self._noise[dtype]
        with gpu.active():
            out, stream = self.backend.empty(shape, dtype), gpu.current_stream()
            start, done = address(out), min(out.nbytes, noise.nbytes)
            gpu.copy(start, address(noise), done, stream)
            while done < out.nbytes:
                gpu.copy(start + done, start, min(done, out.nbytes - done), stream)
                done *= 2
        return out


class RandomDecoder:
    """A network in bfloat16 or in `format`, and its steps on a cache of `pages` pages of random keys and values."""

    def __init__(self, source: RandomSource, shape: Shape, pages: int, format: WeightFormat | None = None) -> None:
        self.source, self.backend, self.shape = source, source.backend, shape
        quantizing = format and QuantizingSource(source, format)
        self.network = build_network(Builder(shape.config, quantizing or source, "bfloat16"))
        for matrix in quantizing.deferred if quantizing else ():
            quantizing.fit(matrix, quantizing.originals[matrix].read())
        layout = CacheLayout(self.network.states)
        pools = [source.random((pages, *pool.page_shape), pool.dtype) for pool in layout.pools]
        # An upload waits for the stream, so after these any other stream may use the weights.
        tokens, rejected = (self.backend.upload(np.zeros(size, np.int32)) for size in ((pages, PAGE_TOKENS), pages))
        self.steps = StepProgram(self.network, None, layout, CacheTensors(tokens, rejected, pools))

    def step(self, step: list[Entry]) -> tuple[Program, Array]:
        """The program that the engine would run for these entries, and its input."""
        shape = shape_of(step).bucket()
        return self.steps.record(shape)[0], pack(step, shape)


def pages_of(batch: int, length: int) -> int:
    """The pages that `entries` uses. Each sequence has room for the token that is drawn."""
    return batch * pages_for(length + 1)


def entries(batch: int, length: int, *, prompts: bool = False, sampling: Sampling | None = None) -> list[Entry]:
    """A step of `batch` sequences of `length` tokens: decodes, or else whole prompts."""
    each, ids = pages_of(1, length), [token % 100 for token in range(length)] if prompts else ()
    pages = (array("i", range(index * each, (index + 1) * each)) for index in range(batch))
    return [Entry(length, [own], sampling or Sampling(), ids=ids) for own in pages]

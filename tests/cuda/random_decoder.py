"""A small decoder with random weights, whose steps are driven by hand."""

from array import array
from functools import cache

import numpy as np

from tests.ops import quantized_cases
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.operands import Heads, Norm, Scores
from warpnet.core.paging import PAGE_TOKENS, pages_for
from warpnet.core.program import record
from warpnet.core.sampling import Sampling
from warpnet.engine.cache import CacheLayout, CacheTensors
from warpnet.engine.program import StepProgram
from warpnet.engine.step import Entry, pack, packed_size, shape_of, unpack
from warpnet.models import DecoderNetwork
from warpnet.models.families.llama import Block
from warpnet.models.layers import Embedding, Mlp, Projection, SelfAttention

VOCAB, PAGES = 1000, 32


def random_network(device, dtype, width=192, heads=Heads(6, 2, 32), bits=None, windows=(None, None), seed=0):  # noqa: B008
    """A Llama-style block for each of `windows`. With `bits`, its matrices are the same random codes on any device."""
    make = Inputs(device, dtype, seed)

    def matrix(n, k, bits=bits):
        if bits:
            return quantized_cases.random_matrix(make, n, k, bits)[1]
        return make.tensor(make.normal(n, k, deviation=k**-0.5))

    def norm(size=width):
        return Norm("rms", 1e-5, make.tensor(make.normal(size, mean=1, deviation=0.1)))

    def block(window):
        qkv, out = Projection(matrix(sum(heads.widths), width)), Projection(matrix(width, heads.widths[0]))
        scores, head_norms = Scores(causal=True, window=window), (norm(heads.size), norm(heads.size))
        mlp = Mlp(Projection(matrix(4 * width, width), None, "silu", True), Projection(matrix(width, 2 * width)))
        return Block(norm(), SelfAttention(heads, qkv, out, scores, rope, *head_norms), norm(), mlp)

    angles = np.outer(np.arange(PAGES * PAGE_TOKENS), 1e4 ** -(np.arange(0, heads.size, 2) / heads.size))
    rope = make.tensor(np.concatenate([np.cos(angles), np.sin(angles)], 1), "float32")
    return DecoderNetwork(
        embedding=Embedding(matrix(VOCAB, width, bits and 8), dtype="float32"),
        blocks=tuple(map(block, windows)),
        final_norm=norm(),
        hidden_norm=Norm("rms", 1),
        lm_head=Projection(matrix(VOCAB, width, bits and 8)),
        causal=True,
        max_tokens=len(angles),
    )


class Decoder:
    """A `random_network`, and a cache of `PAGES` pages."""

    def __init__(self, device, dtype, *sizes, **options):
        network, self.backend = random_network(device, dtype, *sizes, **options), get_backend(device)
        layout = CacheLayout(network.states)
        stored = self.backend.reserve((PAGES, *layout.pools[0].page_shape), dtype)
        stored.commit(stored.tensor.nbytes)
        tokens, rejected = (self.backend.upload(np.zeros(shape, np.int32)) for shape in ((PAGES, PAGE_TOKENS), 64))
        self.program = StepProgram(network, None, layout, CacheTensors(tokens, rejected, [stored.tensor]))
        self._runner, self._compiled = self.backend.step_runner(), cache(self._compile)

    def _compile(self, shape, logits, _kernels):
        if not logits:
            return self._runner.compile(self.program.record(shape)[0])
        inputs = [((packed_size(shape, 1),), "int32")]
        program = record(lambda packed: [self.program.logits(shape, unpack(shape, 1, packed))], self.backend, inputs)
        return self._runner.compile(program)

    def start(self, entries, logits=False):
        shape = shape_of(entries).bucket()
        return self._compiled(shape, logits, KERNEL_CHOICE.get()).start(pack(entries, shape))

    def generate(self, lengths, steps, sampling=Sampling()):  # noqa: B008
        """The tokens after random prompts of these lengths, with two steps in flight on a GPU; and the next logits."""
        random, free = np.random.default_rng(1), iter(range(PAGES))
        pages = [array("i", [next(free) for _ in range(pages_for(length + steps + 1))]) for length in lengths]
        pendings, results = [], []
        for step in range(steps + 1):
            prompts = [() if step else random.integers(VOCAB, size=length).tolist() for length in lengths]
            triples = zip(lengths, pages, prompts, strict=True)
            entries = [Entry(length + step, [own], sampling, ids=ids) for length, own, ids in triples]
            pendings.append(self.start(entries, logits=step == steps))
            while len(pendings) > (self.backend.traits.runs_ahead and step < steps):
                results.append(pendings.pop(0).results()[0][: len(lengths)].copy())
        return np.array(results[:-1]), results[-1]

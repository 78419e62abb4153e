"""For each kernel of a decoder, the shapes and schedules that reach its edges; and a small decoder to run whole.

Each check takes a kernel and a dtype. With `small` it keeps to what a sanitizer gets through quickly.
"""

import numpy as np

import warpnet as wn
from tests.cuda import forcing
from tests.cuda.forcing import forced
from tests.ops import decoder_cases as cases
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core.dtypes import FLOATS
from warpnet.core.operands import Heads, Norm
from warpnet.core.paging import PAGE_TOKENS, Cache
from warpnet.core.step import Entry, Sampling, pack_step, unpack_step
from warpnet.models.decoder import DecoderBlock, DecoderNetwork
from warpnet.models.layers import Projection

# Rows and widths that lead to each kernel.
_PROJECTIONS = {
    "project_8": ((1, 3104), (8, 96), (5, 576)),
    "project_16": ((9, 1056), (16, 32), (13, 576)),
    "project_norm_1": ((1, 1024), (8, 96), (3, 224)),
    "project_norm_2": ((1, 2016), (7, 256), (2, 576)),
    "project_norm_4": ((1, 4096), (5, 288), (4, 768)),
    "project_norm_8": ((1, 4128), (8, 1024), (3, 1056)),
}
ENDINGS = (("gated", "silu"), ("residual", None), ("plain", "gelu_tanh"), ("float32", None))


def check_project(kernel, dtype, small=False):
    """A few blocks walk many tiles round a short ring, and many take a sliver each; by both kinds of copy."""
    schedules = [(-1, 2, 75), (0, 3, 101), (4, None, 301), (7, None, 1), (-3, None, 4300), (2, 1, 33)]
    for index, (variant, blocks, n) in enumerate(schedules[:3] if small else 2 * schedules):
        m, k = _PROJECTIONS[kernel][(index + index // 6) % 3]
        kind = ("layer", "rms")[index // 2 % 2] if "norm" in kernel else None
        stream = ("offset", "spiked", "unit")[index % 3]
        with wn.use_kernels("portable" if index % 5 == 1 else "auto"), forced(kernel, variant, blocks) as used:
            case = (m, n if k < 2000 else min(n, 700), k, kind)
            cases.check_project("cuda", dtype, *case, *ENDINGS[index % 4], index % 3 < 2, stream, seed=index)
        assert used


def check_pre_norm(kernel, dtype, small=False):
    widest = 1024 * int(kernel[-1])
    for variant, width, kind in ((0, 100, "layer"), (1, widest // 4, "rms"), (0, widest - 4, "layer")):
        with forced(kernel, variant) as used:
            cases.check_project("cuda", dtype, 3 if small else 19, 8, width, kind, stream="offset")
        assert used


def check_fp32_gemm(kernel, dtype, small=False):
    rows = 5 if "gemv" in kernel else 140
    for variant, n, k, ending in ((0, 67, 600, "residual"), (1, 264, 264, "residual"), (-1, 523, 72, "float32")):
        if "swapped" in kernel:  # it writes whole, aligned vectors
            n, k = -(-n // 8) * 8, 4 * k
        with forced(kernel, variant, blocks=1 if small else 2) as used:
            cases.check_project("cuda", dtype, rows, n, k, None, ending, bias=variant >= 0)
        assert used


def check_decode(kernel, dtype, small=False):
    """Histories that end on either side of a slice and a page, with every count of warps and of splits."""
    size = int(kernel.rpartition("_")[2])
    spans = [(cached, 1) for cached in ((0, 16, 300) if small else (0, 1, 15, 16, 63, 64, 200, 1111))]
    shapes = [
        {"heads": (4, 2), "size": size, "fraction": 1.0, "norms": True, "spare": 2},
        {"heads": (20, 2), "size": size - 24, "window": 150},
        {"heads": (3, 3), "size": size, "fraction": 0.75, "window": 17, "scale": 0.5},
        {"heads": (7, 1), "size": size - 16, "fraction": 1.0, "norms": True, "order": "shared"},
        {"heads": (2, 1), "size": size, "window": 1},
    ]
    for index, variant in enumerate((2, 0, -1) if small else (2, 0, -1, 9, 1, 5, 7, -6, 14, 3)):
        with forced(kernel, variant) as used:
            cases.check_cached_attention("cuda", dtype, spans, **shapes[index % 5], seed=index)
        assert used


def check_paged(kernel, dtype, small=False):
    tile = forcing.tile_of(kernel)
    size = tile.size - (6 if tile.family == "unaligned" else 8)
    steps = [([(0, 5), (130, 70), (64, 1)], size, None, 2), ([(190, 3), (0, 140)], size, 70, None)]
    if not small:
        steps += [([(0, 700), (63, 1), (128, 1), (1000, 129)], tile.size, window, 3) for window in (None, 200)]
    for spans, head_size, window, blocks in steps:
        with forced(kernel, blocks=blocks) as used:
            cases.check_cached_attention(
                "cuda", dtype, spans, (4, 2), head_size, 0.5, window=window, spare=1, padding=3
            )
        assert used


def check_ends(_, dtype, small=False):
    """The kernels that have no rivals."""
    cases.check_float32_embed("cuda", dtype, 3, 33, (5, 3))
    cases.check_rotation("cuda", dtype, 5, (3, 1), 26, 0.5, True)
    cases.check_rotation("cuda", dtype, 5, (3, 1), 96, 1.0, True)
    cases.check_recall("cuda", dtype, [(0, 3), (63, 2), (5, 1)], spare=1, padding=2)
    filters = {"temperature": 0.8, "top_p": 0.5, "penalty": 1.5}
    rows = [(70, {}), (3, None), (200, filters), (0, filters | {"top_k": 20}), (0, filters | {"top_k": 1500})]
    cases.check_sample("cuda", dtype, 4201 if small else 140_001, rows, spare=1)


CHECKS = (
    (check_project, forcing.PROJECT_KERNELS),
    (check_pre_norm, forcing.PRE_NORM_KERNELS),
    (check_fp32_gemm, forcing.FP32_GEMM_KERNELS),
    (check_decode, forcing.DECODE_KERNELS),
    (check_paged, forcing.PAGED_KERNELS),
    (check_ends, [("decoder_ends", dtype) for dtype in FLOATS]),
)


class Decoder:
    """Two Llama-style blocks with random weights, and a cache of `pages` pages."""

    VOCAB = 1000

    def __init__(self, device, dtype, width=192, heads=Heads(6, 2, 32), pages=32):  # noqa: B008
        make, self.backend = Inputs(device, dtype), get_backend(device)

        def weight(n, k):
            return make.tensor(make.normal(n, k, deviation=k**-0.5))

        def norm(size=width):
            return Norm("rms", 1e-5, make.tensor(make.normal(size, mean=1, deviation=0.1)))

        def block():
            qkv, out = (
                Projection(weight(sum(heads.widths), width), None),
                Projection(weight(width, heads.widths[0]), None),
            )
            up = Projection(weight(4 * width, width), None, activation="silu", gated=True)
            down = Projection(weight(width, 2 * width), None)
            return DecoderBlock(norm(), qkv, out, norm(), up, down, None, None, norm(heads.size), norm(heads.size))

        angles = np.outer(np.arange(pages * PAGE_TOKENS), 1e4 ** -(np.arange(0, heads.size, 2) / heads.size))
        table = make.tensor(np.concatenate([np.cos(angles), np.sin(angles)], 1), "float32")
        parts = weight(self.VOCAB, width), weight(self.VOCAB, width), heads, (block(), block()), norm(), Norm("rms", 1)
        self.network = DecoderNetwork(*parts, None, len(angles), rotary_table=table)
        self.stored = self.backend.reserve((pages, 2, 2, PAGE_TOKENS, heads.widths[1]), dtype)
        self.stored.commit(self.stored.tensor.nbytes)
        tokens, latest = (make.tensor(np.zeros(shape), "int32") for shape in ((pages, PAGE_TOKENS), 64))
        self.cache = Cache(self.stored.tensor, tokens, latest)
        self.runner = self.backend.runner(self._step, ordered=True)

    def _step(self, settings, packed):
        capacity, logits = settings
        ids, positions, histories = unpack_step(capacity, packed)
        return (self.network.step_logits if logits else self.network.step)(ids, positions, self.cache, histories)

    def submit(self, entries, logits=False):
        capacity, packed = pack_step(entries, padded=self.backend.replays_graphs)
        return self.runner.submit((capacity, logits), packed, rows=len(entries))

    def generate(self, lengths, steps, sampling=Sampling()):  # noqa: B008
        """The tokens after random prompts of these lengths, with two steps always in flight; and the next logits."""
        random, free = np.random.default_rng(1), iter(range(self.cache.tokens.shape[0]))
        pages = [[next(free) for _ in range(-(-(length + steps) // PAGE_TOKENS))] for length in lengths]

        def entries(step):
            for slot, length in enumerate(lengths):
                ids = [-1] if step else random.integers(self.VOCAB, size=length).tolist()
                yield Entry(ids, length + step, pages[slot][: -(-(length + step) // PAGE_TOKENS)], slot, sampling)

        pendings = [self.submit(list(entries(step)), logits=step == steps) for step in range(steps + 1)]
        return np.array([pending.result() for pending in pendings[:-1]]), pendings[-1].result()

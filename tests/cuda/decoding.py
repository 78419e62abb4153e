"""For each kernel of a decoder, the shapes and schedules that reach its edges.

Each check takes a kernel and a dtype. With `small` it keeps to what a sanitizer gets through quickly.
"""

import warpnet as wn
from tests.cuda import forcing
from tests.cuda.forcing import forced
from tests.ops import decoder_cases as cases
from tests.ops import token_cases
from warpnet.core.dtypes import FLOATS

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
    size, _, most_rows = kernel.rpartition("_")[2].partition("x")
    size, histories = int(size), (0, 16, 300) if small else (0, 1, 15, 16, 61, 63, 64, 200, 1111)
    fp8 = "fp8" in kernel
    general = bool(most_rows)
    shapes = [
        {"heads": (4, 2), "size": size, "fraction": 1.0, "norms": True, "spare": 2},
        {"heads": (20, 2), "size": size - (16 if fp8 else 24), "window": 150, "sinks": general},
        {"heads": (3, 3), "size": size, "fraction": 0.75, "window": 17, "scale": 0.5, "cap": 5.0 if general else None},
        {"heads": (7, 1), "size": size - 16, "fraction": 1.0, "norms": "all" if general else True, "order": "shared"},
        {"heads": (2, 1), "size": size, "window": 1},
    ]
    for index, variant in enumerate((2, 0, -1) if small else (2, 0, -1, 9, 1, 5, 7, -6, 14, 3)):
        rows = (5, 8, 2)[index % 3] if general and index not in (1, 3, 7) else 1  # those three need it anyway
        spans = [(cached, rows) for cached in histories]
        if index % 2 and rows == 1:  # beside chunks, whose rows it must leave alone
            spans += [(3, 20), (70, 1)]
        with forced(kernel, variant) as used:
            cases.check_cached_attention("cuda", dtype, spans, **shapes[index % 5], fp8=fp8, seed=index)
        assert used


def check_paged(kernel, dtype, small=False):
    tile = forcing.tile_of(kernel)
    size = tile.size - (6 if tile.family in ("unaligned", "simt") else 16 if tile.fp8 else 8)
    steps = [([(9, 1), (0, 5), (130, 70), (64, 1)], size, None, 2), ([(190, 3), (0, 140)], size, 70, None)]
    if not small:
        steps += [([(0, 700), (63, 1), (128, 1), (1000, 129)], tile.size, window, 3) for window in (None, 200)]
    for index, (spans, head_size, window, blocks) in enumerate(steps):
        cap = 3.0 if index % 2 and tile.general else None
        sinks = tile.general and index % 3 == 0
        fp8 = tile.fp8 or (tile.general and tile.family in ("mma", "simt") and index in (1, 2))
        options = {"window": window, "cap": cap, "sinks": sinks, "fp8": fp8, "spare": 1, "padding": 3}
        with forced(kernel, blocks=blocks) as used:
            cases.check_cached_attention("cuda", dtype, spans, (4, 2), head_size, 0.5, **options)
        assert used


def check_ends(_, dtype, small=False):
    """The kernels that have no rivals."""
    cases.check_float32_embed("cuda", dtype, 3, 33, (5, 3))
    cases.check_rotation("cuda", dtype, 5, (3, 1), 26, 0.5, True)
    cases.check_rotation("cuda", dtype, 5, (3, 1), 96, 1.0, True)
    cases.check_rotation("cuda", dtype, 5, (3, 1), 512, 0.25, "all")
    cases.check_rotation("cuda", dtype, 5, (3, 1), 266, 1.0, "all")
    for width in 4, 33, 516, 8192:
        cases.check_post_norm("cuda", dtype, 3, width, 0.5)
    cases.check_gather("cuda", dtype, 9, 33, 4)


def check_tokens(_, dtype, small=False):
    """The kernels of csrc/tokens."""
    vocab, filters = 4201 if small else 140_001, {"temperature": 0.8, "top_p": 0.5, "penalty": 1.5}
    adjusted = filters | {"biases": 300, "presence_penalty": 0.5, "frequency_penalty": 0.25, "masked": True}
    rows = [(70, {}), (200, filters), (0, filters | {"top_k": 20}), (0, filters | {"top_k": 1500}), (63, adjusted)]
    token_cases.check_feed("cuda", dtype, [(0, 3), (63, 2), (5, 1)], spare=1, padding=2)
    token_cases.check_sample("cuda", dtype, vocab, [*rows, (3, None), (4, None)], spare=1)
    token_cases.check_sample("cuda", dtype, vocab, rows[-2:], queries=3, spare=1)
    token_cases.check_log_probs("cuda", dtype, vocab, [20, 0, None, 3], spare=1)
    token_cases.check_ngram_draft("cuda", dtype, [1, 60, 1500], 7, 3, spare=1)
    token_cases.check_accept_and_rewind("cuda", dtype, 3, 4, 2)


CHECKS = (
    (check_project, forcing.PROJECT_KERNELS),
    (check_pre_norm, forcing.PRE_NORM_KERNELS),
    (check_fp32_gemm, forcing.FP32_GEMM_KERNELS),
    (check_decode, forcing.DECODE_KERNELS),
    (check_paged, forcing.PAGED_KERNELS),
    (check_ends, [("decoder_ends", dtype) for dtype in FLOATS]),
    (check_tokens, [("tokens", "float32")]),
)

"""Runs every kernel on small, ragged shapes, for compute-sanitizer: `python -m tests.cuda.small_shapes [WORD ...]`.

Words keep only the kernels whose "name.dtype" holds one of them.
"""

import sys
from functools import partial

import cupy

from tests.cuda import convolving, decoding, delta, experts, fp8, quantized
from tests.cuda.folding import Chain
from tests.cuda.forcing import ATTENTION_KERNELS, GEMM_KERNELS, ROW_KERNELS, folds_norms, forced, needs_hopper, tile_of
from tests.ops import cases
from tests.speech import cases as speech
from warpnet.backends import get_backend
from warpnet.core.dtypes import FLOATS
from warpnet.core.operands import POOLING_MODES


def gemm(kernel, dtype):
    rows, gated = 5 if "gemv" in kernel else 140, "gated" in kernel
    for variant, n, k in ((0, 67, 600), (1, 264, 264), (-1, 264, 264)):
        if "swapped" in kernel:  # it writes whole, aligned vectors, and has deeper rings
            n, k = 2 * n // 8 * 8 - 24, 5 * k
        with forced(kernel, variant, blocks=1):
            cases.check_linear("cuda", dtype, rows, n, k, True, "gelu", True, gated)
    if folds_norms(kernel):
        with forced(kernel, blocks=1):
            Chain(dtype, 192).check(20)


def attention(kernel, dtype):
    tile = tile_of(kernel)
    size = tile.size - (7 if tile.family == "unaligned" else 8)
    reach = None if tile.family in ("mma", "wgmma") else 5
    with forced(kernel, blocks=2):
        cases.check_packed_attention(
            "cuda", dtype, [3, 0, 200], (2, 1), size, padding=5, spare=1, reach=reach, causal=True
        )
        cases.check_attention("cuda", dtype, 1, 70, 33, (1, 1), size, window=9)


def rows(kernel, dtype):
    for variant, width in ((0, 33), (0, 264), (1, 2001)):
        with forced(kernel, variant):
            if "softmax" in kernel:
                cases.check_softmax("cuda", dtype, 3, width)
            else:
                cases.check_embed("cuda", dtype, 3, width, (5, 3, 2) if "sum" in kernel else (5,), "layer")


def others(_, dtype):
    cases.check_matmul("cuda", dtype, ((2, 1, 9, 33), (3, 33, 17)))
    cases.check_map("cuda", dtype, ((3, 33), (33,)), out_dtype="float32")
    cases.check_activation("cuda", dtype, "silu", (3, 33))
    cases.check_rotary("cuda", dtype, 5, (2, 1), 26)
    cases.check_pool("cuda", dtype, [3, 0, 140], 33, POOLING_MODES, skip=1, padding=2, spare=1)
    cases.check_patches("cuda", dtype, 2, 9, 13, 3, 4)


def main(words):
    cupy.cuda.set_allocator(None)  # a pool would hide an access just past a tensor's end
    hopper = get_backend("cuda").kernel_set == "hopper"
    groups = (
        (gemm, GEMM_KERNELS),
        (attention, ATTENTION_KERNELS),
        (rows, ROW_KERNELS),
        *(
            (partial(check, small=True), kernels)
            for module in (convolving, decoding, delta, experts, fp8, quantized)
            for check, kernels in module.CHECKS
        ),
        (speech.small_shapes, [("speech", t) for t in FLOATS]),
        (others, [("others", t) for t in FLOATS]),
    )
    jobs = {f"{kernel}.{dtype}": partial(run, kernel, dtype) for run, pairs in groups for kernel, dtype in pairs}
    for name, job in jobs.items():
        if (hopper or not needs_hopper(name)) and (not words or any(word in name for word in words)):
            print(name, flush=True)
            job()


if __name__ == "__main__":
    main(sys.argv[1:])

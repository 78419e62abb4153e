"""The FP8 GEMM against cuBLASLt, on the same codes and scales, and with sums promoted to float32 in both.

x has a scale for each 128 columns of a row, and the weight one for each block of 128 x 128. cuBLASLt is also timed with
one scale for each operand, which is less work and another answer.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import accuracy, operands, timing
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare_flops
from benchmarks.harness.shapes import Gemm
from warpnet.backends import get_backend
from warpnet.backends.cuda.compiler import lower
from warpnet.backends.cuda.ops.linear.fp8_plans import padded_rows
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear
from warpnet.core.program import record
from warpnet.formats.fp8 import BAND_ROWS, TILE_COLUMNS, Fp8

# Llama-3.1-8B's four matrices, then two squares and two of BERT-large's.
SHAPES = (
    *(Gemm(m, n, k) for m in (64, 256, 2048) for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))),
    Gemm(4096, 4096, 4096),
    Gemm(8192, 8192, 8192),
    Gemm(16384, 3072, 1024),
    Gemm(16384, 1024, 4096),
)
_FORMAT = Fp8(TILE_COLUMNS, square=True)


def cases(setup: Setup) -> list[Case]:
    """A row for each shape."""
    return [Case("FP8 GEMM", str(shape), partial(measure, shape), operands.start) for shape in SHAPES]


class _Operands:
    """One set of random codes and scales, laid out for each library."""

    def __init__(self, shape: Gemm) -> None:
        (m, n, k), slices, self.shape = shape, shape.k // TILE_COLUMNS, shape
        self.x, self.weight = (
            (100 * torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn)
            for rows in (padded_rows(m), n)
        )
        self.x_scales = (0.5 + torch.rand(slices, padded_rows(m), device="cuda")) / 100
        self.weight_scales = (0.5 + torch.rand(n // TILE_COLUMNS, slices, device="cuda")) / 100 / k**0.5
        tiles = self.weight.view(torch.uint8).view(-1, BAND_ROWS, slices, TILE_COLUMNS).transpose(1, 2)
        scales = self.weight_scales.repeat_interleave(TILE_COLUMNS // BAND_ROWS, 0).repeat_interleave(BAND_ROWS, 1)
        self.data = torch.cat([tiles.flatten(1), scales.view(torch.uint8)], 1)

    def warpnet(self, out: torch.Tensor) -> Callable[[], None]:
        """The GEMM alone, without the kernel that would narrow x for it."""
        backend, (m, n, k) = get_backend("cuda"), self.shape
        inputs = [((m, k), "bfloat16"), (tuple(self.data.shape), "uint8")]
        program = record(lambda x, data: [Linear(x, Quantized(data, (n, k), _FORMAT, x.dtype)).run()], backend, inputs)
        launch = lower(program.nodes, (), backend.target, in_graph=False)[0][-1]
        for field, tensor in ("x", self.x), ("x_scales", self.x_scales), ("weight", self.data), ("out", out):
            setattr(launch.params, field, tensor.data_ptr())
        bound = [launch.bind()]

        def call() -> None:
            with backend.gpu.active():
                backend.gpu.launch(bound, backend.gpu.current_stream())

        return call

    def cublas(self) -> torch.Tensor:
        return torch._scaled_mm(self.x, self.weight.T, self.x_scales.T, self.weight_scales.T, out_dtype=torch.bfloat16)

    def cublas_by_tensor(self) -> torch.Tensor:
        scales = self.x_scales[0, 0], self.weight_scales[0, 0]
        return torch._scaled_mm(self.x, self.weight.T, *scales, out_dtype=torch.bfloat16)

    def exact(self, rows: slice) -> torch.Tensor:
        x = self.x[rows].float() * self.x_scales.T[rows].repeat_interleave(TILE_COLUMNS, 1)
        scales = self.weight_scales.repeat_interleave(TILE_COLUMNS, 0).repeat_interleave(TILE_COLUMNS, 1)
        return x @ (self.weight.float() * scales).T


def measure(shape: Gemm) -> Figures:
    """Check WarpNet's answer, and then race. Each call takes operands that have left the L2 cache."""
    count = max(2, operands.ROTATION_BYTES // ((shape.m + shape.n) * shape.k))
    sets, rows = [_Operands(shape) for _ in range(count)], slice(None, None, max(shape.m // 61, 1))
    out = torch.empty(shape.m, shape.n, dtype=torch.bfloat16, device="cuda")
    calls = {
        WARPNET: [each.warpnet(out) for each in sets],
        "cuBLASLt": [each.cublas for each in sets],
        "cuBLASLt, scales by tensor": [each.cublas_by_tensor for each in sets],
    }
    calls[WARPNET][0]()
    accuracy.check(WARPNET, out[rows].float(), sets[0].exact(rows), accuracy.BFLOAT16)
    turns = itertools.cycle(range(count))
    rotating = {name: partial(lambda own: own[next(turns)](), own) for name, own in calls.items()}
    return compare_flops(timing.device_times(rotating), shape.flops)

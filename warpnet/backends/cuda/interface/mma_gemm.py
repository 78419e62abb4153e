"""The tiles of csrc/gemm/mma.cu, the GEMM for cards other than Hopper. It takes `GemmParams`.

Its `cluster` is the number of blocks that share a tile's k. With more than one, `out` is float32
`[cluster, m, n]` and takes the bare sums. `finish_gemm` is then given those as `x`, with the real ending.
"""

from typing import NamedTuple


class MmaGemm(NamedTuple):
    """A tile of `m` rows of x and `n` of the weight, shared by a grid of warps, and its ring of slices of k."""

    m: int
    n: int
    warps_down: int
    warps_across: int
    depth: int
    stages: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"gemm_mma_{self.m}x{self.n}"

    @property
    def template(self) -> tuple[object, ...]:
        """Its arguments in C++."""
        return self


MMA_GEMMS = (
    MmaGemm(128, 256, 2, 4, 32, 4),
    MmaGemm(128, 128, 2, 2, 64, 3),
    MmaGemm(64, 128, 2, 2, 64, 4),
    MmaGemm(32, 64, 1, 4, 64, 6),
)

"""The kernels of csrc/rows/, and the embedding that starts a float32 residual stream."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, NamedTuple

from warpnet.backends.cuda.interface.common import NormKind, OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.structs import FloatsOut, In, Int64, IntsIn, Out, Struct

MAX_ROW_THREADS = 512

Pooling = IntEnum("Pooling", "first last max mean mean_sqrt_len weighted_mean", start=0)


@dataclass(kw_only=True)
class RowParams(Struct):
    """Softmax of `sources[0]`, or the norm of the sum of the sources. A source with ids gathers its rows."""

    sources: Annotated[tuple[In, ...], 3]
    ids: Annotated[tuple[IntsIn, ...], 3] = ()
    weight: In = None
    bias: In = None
    out: Out
    rows: Int64
    width: int
    norm: NormKind = NormKind.none
    eps: float = 0.0
    row_threads: int  # in each block: a power of two up to 32, or a multiple of 32
    cluster: int  # blocks that share a row
    backwards: bool  # start with the last row


@dataclass(kw_only=True)
class EmbedParams(Struct):
    """The float32 sum of rows of up to three 16-bit tables."""

    sources: Annotated[tuple[In, ...], 3]
    ids: Annotated[tuple[IntsIn, ...], 3]
    out: FloatsOut
    rows: Int64
    width: int
    overlap: OverlapParams = field(default_factory=OverlapParams)


@dataclass(kw_only=True)
class PoolParams(Struct):
    """One mode of `Pool`."""

    x: In
    out: FloatsOut
    out_pitch: Int64
    width: int
    sequences: SequenceParams
    mode: Pooling


class RowKernel(NamedTuple):
    """Each thread holds `vectors` vectors of 16 bytes. Every family also has a streaming kernel, which holds none."""

    family: str
    vectors: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"{self.family}_{self.vectors or 'streaming'}"

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return (self.vectors,)


NORMS = tuple(RowKernel("norm", vectors) for vectors in (2, 3, 4, 8))
SUM_NORMS = tuple(RowKernel("sumnorm", vectors) for vectors in (2, 3, 4))
SOFTMAXES = tuple(RowKernel("softmax", vectors) for vectors in (2, 3, 4, 8))

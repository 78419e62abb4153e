"""Records that describe how an op should read its tensors."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.tensor import Shape, Tensor

MAX_HEAD_SIZE = 512
ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "tanh")
POOLING_MODES = ("first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean")

# A packed batch's table starts with these three numbers; each sequence's first row follows, then the last one's end.
LIVE_COUNT, LONGEST, POOL_SKIP, STARTS = range(4)


class Operand:
    """A record among an op's arguments. The tensors in it count as the op's own."""


@dataclass(frozen=True)
class Sequences(Operand):
    """How the rows of a `[T, width]` tensor divide into sequences.

    Without a table there are `count` sequences of equal length. With one, `count` is only a capacity and the lengths
    are data, so one recording serves every batch that fits. Rows past the last sequence hold arbitrary bits.
    """

    count: int
    table: Tensor | None = None  # int32 [STARTS + count + 1]


@dataclass(frozen=True)
class Heads:
    """Attention heads: `count` query heads share `kv_count` key and value heads, all `size` wide."""

    count: int
    kv_count: int
    size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The columns that queries, keys and values take."""
        return self.count * self.size, self.kv_count * self.size, self.kv_count * self.size


@dataclass(frozen=True)
class Norm(Operand):
    """A normalisation over the last axis, then `* weight + bias`.

    `layer` is `(x - mean) / sqrt(variance + eps)`, `rms` is `x / sqrt(mean(x²) + eps)` and `l2` is
    `x / max(‖x‖, eps)`.
    """

    kind: str
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def vectors(self) -> list[Tensor]:
        """Those of `weight` and `bias` that it has."""
        return [vector for vector in (self.weight, self.bias) if vector is not None]


@dataclass(frozen=True)
class Angles(Operand):
    """A rotary table whose rows are computed as they are read, so that a long context takes no memory.

    Only a device whose traits say `computes_angles` reads one.
    """

    speeds: Tensor  # float32 [2, R / 2]: the radians from one position to the next, in the short rows and the others
    rows: int
    short_rows: int  # LongRoPE's first rows, after which positions start again from 0
    gain: float

    @property
    def shape(self) -> Shape:
        """That of the table."""
        return self.rows, 2 * self.speeds.shape[1]


def rotary_rows(rows: Array, speeds: Array, short_rows: int, gain: float) -> Array:
    """Some rows of the table that `Angles` stands for. An angle is rounded to float32, as it was in training."""
    is_long = (rows >= short_rows).astype(np.int32)
    angles = (rows - short_rows * is_long).astype(np.float32)[:, None] * speeds[is_long]
    table: Array = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * gain
    return table


RotaryTable = Tensor | Angles


@dataclass(frozen=True)
class Rotation(Operand):
    """What happens to queries and keys between their projection and attention: a norm of each head, then RoPE.

    A row of `table` holds R / 2 cosines, then R / 2 sines, times any attention factor. Element i of a head pairs with
    i + R / 2, and elements from R on pass through.
    """

    positions: Tensor  # int32 [T]: rows of `table`, which LongRoPE offsets from the tokens' indices
    table: RotaryTable  # float32 [rows, R]
    query_norm: Norm | None = None  # rms, with a weight as wide as a head and no bias
    key_norm: Norm | None = None
    value_eps: float | None = None  # gives each head of values an RMS norm too, which has no weight

    @property
    def norms(self) -> list[Norm]:
        """Those of `query_norm` and `key_norm` that it has."""
        return [norm for norm in (self.query_norm, self.key_norm) if norm is not None]


@dataclass(frozen=True)
class Scores(Operand):
    """How the products of queries and keys become attention's scores: scaled, capped, biased and masked.

    A query sees the keys less than `window` positions away, and only those up to its own position if `causal`.
    """

    scale: float | None = None  # by default 1 / sqrt(head size)
    causal: bool = False
    window: int | None = None
    bias: Tensor | None = None  # float32 [heads, 2R + 1], indexed by R + clip(key - query, -R, R)
    cap: float | None = None  # a soft cap: a scaled product x becomes cap * tanh(x / cap)
    sinks: Tensor | None = None  # float32 [heads]: one more score in each softmax, as it is, and with no value


class WeightFormat(Hashable, Protocol):
    """How a matrix is stored in fewer bits. `warpnet.formats` holds them."""

    name: str
    """What `load` and a saved model call it, and the tag in the names of its kernels."""
    bits_per_weight: float
    """The storage of one weight, with its share of the scales, in a matrix of many columns."""
    calibrated: bool
    """Whether `fit` needs the importance of each column."""
    block_rows: int
    """The rows of the matrix that one row of its data holds."""

    def data_shape(self, shape: Shape) -> Shape:
        """The shape of the uint8 data of a matrix of `shape`."""

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        """The float32 values of some rows of data, `block_rows` for each, rounded to `dtype`. It defines the format."""

    def fit(self, weight: Array, importance: Array | None) -> Array:
        """The data of a matrix that is close to `weight`."""


@dataclass(frozen=True)
class Quantized(Operand):
    """A matrix of `dtype`, stored in `format`."""

    data: Tensor  # uint8, of `format.data_shape(shape)`
    shape: Shape
    format: WeightFormat
    dtype: str
    order: Tensor | None = None
    """On a GPU, if the data holds the columns in another order: int32 `[2, columns]`, that order and its inverse."""
    input_bits: int | None = field(default=None, compare=False)
    """8 or 16 lets the CPU's kernels round what it multiplies to such integers, with a scale for every 64 columns."""

    @property
    def device(self) -> str:
        """Where the data is."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes that the data takes."""
        return self.data.nbytes


Matrix = Tensor | Quantized

"""Records that describe how an op should read its tensors."""

from dataclasses import dataclass

from warpnet.core.tensor import Shape, Tensor

MAX_HEAD_SIZE = 128
ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "tanh")
POOLING_MODES = ("first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean")

# A packed batch's table starts with these three numbers; each sequence's first row follows, then the last one's end.
LIVE_COUNT, LONGEST, POOL_SKIP, STARTS = range(4)

FORMATS = {"int8": 8, "int4": 4}  # and the bits of their codes
BAND_ROWS, TILE_COLUMNS, HEADER_BYTES = 16, 64, 64


@dataclass(frozen=True)
class Sequences:
    """How the rows of a `[T, width]` tensor divide into sequences.

    Without a table there are `count` sequences of equal length. With one, `count` is only a capacity and the lengths
    are data, so one recording serves every batch that fits. Rows past the last sequence hold arbitrary bits.
    """

    count: int
    table: Tensor | None = None  # int32 [STARTS + count + 1]; an input of a recording, never an op's result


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
class Norm:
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
class Rotation:
    """What happens to queries and keys between their projection and attention: a norm of each head, then a turn.

    A row of `table` holds R / 2 cosines, then R / 2 sines, times any attention factor. Element i of a head pairs with
    i + R / 2, and elements from R on pass through.
    """

    positions: Tensor  # int32 [T]: rows of `table`, which are not always places in a cache
    table: Tensor  # float32 [rows, R]
    query_norm: Norm | None = None  # rms, with a weight as wide as a head and no bias
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Quantized:
    """A matrix of `dtype`, stored as codes of `bits` bits with a scale and an offset for each group of them.

    A group is `TILE_COLUMNS` of a row with four bits, and a whole row with eight.
    """

    data: Tensor  # uint8, of `packed_shape`
    shape: Shape
    bits: int
    dtype: str

    @property
    def device(self) -> str:
        """Where the data is."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes that codes, scales and offsets take."""
        return self.data.nbytes


Matrix = Tensor | Quantized


def packed_shape(shape: Shape, bits: int) -> Shape:
    """The bands of a quantised matrix, and the bytes of each."""
    bands, tiles = -(-shape[0] // BAND_ROWS), -(-shape[1] // TILE_COLUMNS)
    return bands, tiles * BAND_ROWS * TILE_COLUMNS * bits // 8 + HEADER_BYTES * (tiles if bits == 4 else 1)

"""How a decoder attends to an encoder's output, whose keys and values are computed once and kept in a *slot*."""

from dataclasses import dataclass

from warpnet.core import checks, dtypes
from warpnet.core.operands import Operand
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text
from warpnet.core.paging import BlockTable
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import InputError, UnsupportedError

MAX_CROSS_HEAD_SIZE = 128


@dataclass(frozen=True)
class EncodedKV(Operand):
    """The keys and values of encoded inputs, and the slot of each of a step's sequences. Only those need memory."""

    pool: Tensor  # the model's dtype, [slots, layers, 2, heads, keys, size]
    slots: Tensor  # int32 [sequences]
    table: BlockTable


@dataclass(frozen=True)
class StoreEncoded(Op):
    """Writes one layer of some `slots`. `kv` has their inputs end to end, with keys and values side by side."""

    kv: Tensor
    pool: Tensor
    slots: Tensor
    layer: int

    def check(self) -> list[Spec]:
        kv, slots = checks.tensor("store", "kv", self.kv), checks.tensor("store", "slots", self.slots, ("int32",))
        heads, keys, size = _check_pool("store", self.pool, self.layer, kv.dtype)
        checks.optional("store", "kv", kv, kv.dtype, (slots.size * keys, 2 * heads * size))
        return []

    def writes(self) -> list[Tensor]:
        return [self.pool]

    def cost(self, meter: Meter) -> Cost:
        return Cost("store keys", shape_text(*self.kv.shape), self.kv.dtype, 0, 2 * self.kv.nbytes)


@dataclass(frozen=True)
class CrossAttention(Op):
    """`softmax(q @ k.T / sqrt(size)) @ v` for each row of a step, over all the keys in its sequence's slot.

    Padding rows hold arbitrary bits.
    """

    queries: Tensor
    encoded: EncodedKV
    layer: int

    def check(self) -> list[Spec]:
        op, table = "cross-attention", self.encoded.table
        queries = checks.tensor(op, "q", self.queries, min_ndim=2)
        heads, _, size = _check_pool(op, self.encoded.pool, self.layer, queries.dtype)
        checks.optional(op, "q", queries, queries.dtype, (queries.shape[0], heads * size))
        checks.optional(op, "the slots", self.encoded.slots, "int32", (table.sequences.count,))
        checks.block_table(op, table, queries.shape[0])
        return [Spec(queries.shape, queries.dtype)]

    def cost(self, meter: Meter) -> Cost:
        pool, rows = self.encoded.pool, meter.shape[0]
        heads, keys, size = pool.shape[3:]
        sequences = len(meter.live.lengths) if meter.live else self.encoded.slots.size
        nbytes = dtypes.nbytes((2, sequences * keys + rows, heads, size), pool.dtype)
        flops = 4 * rows * keys * heads * size
        return Cost("cross-attention", shape_text(rows, keys, heads, size), pool.dtype, flops, nbytes)


def _check_pool(op: str, pool: Tensor, layer: int, dtype: str) -> Shape:
    """Returns its heads, keys and head size."""
    shape = checks.tensor(op, "the pool", pool, (dtype,)).shape
    if len(shape) != 6 or shape[2] != 2 or 0 in shape or not 0 <= layer < shape[1]:
        raise InputError(f"{op}: a pool of shape {shape} has no keys and values for layer {layer}")
    if shape[5] > MAX_CROSS_HEAD_SIZE:
        raise UnsupportedError(f"{op}: head size {shape[5]} is outside the supported 1 to {MAX_CROSS_HEAD_SIZE}")
    return shape[3:]

"""Tensor parallelism: splits a decoder's layers among ranks, reading each matrix only when its turn comes.

A rank has some heads of each attention layer, and some hidden units of each MLP and expert. It holds those rows of the
projections into them, and those columns of the projection back, whose results the backend sums over the ranks. All else
is the same on every rank. The shards have equal shapes, so they form one network, which looks like a narrower model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from warpnet.checkpoint.mapped import release
from warpnet.core.backend import Ranks
from warpnet.core.dtypes import NUMPY, Array
from warpnet.core.operands import Heads, Matrix, Quantized
from warpnet.core.recurrence import DeltaHeads
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.formats import cutting
from warpnet.formats.banded import TILE_COLUMNS
from warpnet.models.families.ministral3 import GrowingAttention, Growth
from warpnet.models.layers import Mlp, Projection, SelfAttention
from warpnet.models.layers.delta import DeltaNet, GatedAttention
from warpnet.models.layers.experts import Mixture
from warpnet.models.networks import Network, parts_of

_Layer = TypeVar("_Layer")
_Indices = Sequence[Array]
"""Those of each rank; -1 is padding."""


@dataclass(frozen=True, kw_only=True)
class _WholeProjection(Projection):
    """The projection back from some heads, where a quantised matrix's groups of columns do not end with them.

    Every rank then has the whole matrix, and gives it zeros in place of the other ranks' heads.
    """

    mask: Tensor  # [ranks, 1]: 1 for this rank
    run: int  # the ranks take turns with this many columns

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        return super().__call__((x.reshape(-1, 1, self.run) * self.mask).reshape(x.shape[0], -1), **options)


def check_split(network: Network, count: int, source: object) -> None:
    """Refuse a network that `count` ranks cannot share equally. It needs no weights."""

    def require(setting: str, value: int, *, may_repeat: bool = False) -> None:
        if value % count and not (may_repeat and count % value == 0):
            rule = "divides it, or is a multiple of it" if may_repeat else "divides it"
            raise UnsupportedError(
                f"{source}: {setting} is {value}, which cannot be split among {count} devices; "
                f"use a number of devices that {rule}"
            )

    for attention in parts_of(network.blocks, SelfAttention):
        require("num_attention_heads", attention.heads.count)
        require("num_key_value_heads", attention.heads.kv_count, may_repeat=True)
    for delta in parts_of(network.blocks, DeltaNet):
        require("linear_num_value_heads", delta.heads.count)
        require("linear_num_key_heads", delta.heads.key_count, may_repeat=True)
    for mlp in parts_of(network.blocks, Mlp):
        require("the MLP's intermediate_size", mlp.down.weight.shape[1])
    for mixture in parts_of(network.blocks, Mixture):
        require("the experts' intermediate_size", mixture.down.shape[1])


def shard(network: Network, ranks: Ranks, source: object) -> Network:
    """The network on `ranks`. Its matrices may be those that `Builder.matrix` has deferred."""
    check_split(network, ranks.count, source)
    return _Sharder(ranks).moved(network)


class _Sharder:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._count = ranks, ranks.count
        self._done: dict[int, Any] = {}  # by id, so that what layers share stays shared

    def moved(self, value: _Layer) -> _Layer:
        """Any part of a network, split if it is a layer that can be, and otherwise with its tensors on every rank."""
        return self._once(value, self._moved)

    def _once(self, value: _Layer, move: Callable[[Any], Any]) -> _Layer:
        if id(value) not in self._done:
            self._done[id(value)] = value, move(value)
        found: _Layer = self._done[id(value)][1]
        return found

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor | Quantized):
            return self._whole(_read(value))
        if isinstance(value, SelfAttention):
            return self._attention(value)
        if isinstance(value, DeltaNet):
            return self._delta_net(value)
        if isinstance(value, Mlp):
            return self._mlp(value)
        if isinstance(value, Mixture):
            return self._mixture(value)
        if type(value) is tuple:
            return tuple(map(self.moved, value))
        return self._with(value) if is_dataclass(value) else value

    def _with(self, layer: Any, **split: Any) -> Any:
        """`layer` with these fields, and its others moved."""
        others = {part.name: self.moved(getattr(layer, part.name)) for part in fields(layer) if part.name not in split}
        return replace(layer, **others, **split)

    def _attention(self, layer: SelfAttention) -> SelfAttention:
        heads = layer.heads
        queries, keys = _deal(heads.count, self._count), _deal(heads.kv_count, self._count)
        query_size = heads.size * (2 if isinstance(layer, GatedAttention) else 1)
        # Some of Gemma 4's layers project no values, or neither keys nor values.
        kinds = (layer.qkv.weight.shape[0] - heads.count * query_size) // heads.widths[1]
        rows = _stacked([(queries, heads.count, query_size), *[(keys, heads.kv_count, heads.size)] * kinds])
        split = {
            "heads": Heads(len(queries[0]), len(keys[0]), heads.size),
            "qkv": self._into(layer.qkv, rows),
            "out": self._from_heads(layer.out, _stacked([(queries, heads.count, heads.size)])),
            "scores": self._with(layer.scores, sinks=self._slices(layer.scores.sinks, queries)),
        }
        if isinstance(layer, GrowingAttention):
            split["growth"] = self._once(layer.growth, partial(self._growth, rows))
        found: SelfAttention = self._with(layer, **split)
        return found

    def _growth(self, rows: _Indices, growth: Growth) -> Growth:
        by_column = self._rows(growth.by_column, rows)
        assert isinstance(by_column, Tensor)
        return Growth(growth.period, self.moved(growth.by_position), by_column)

    def _delta_net(self, layer: DeltaNet) -> DeltaNet:
        heads = layer.heads
        values, keys = _delta_heads(heads, self._count)
        of_keys, of_values = (keys, heads.key_count, heads.key_size), (values, heads.count, heads.size)
        convolved, gates = [of_keys, of_keys, of_values], [(values, heads.count, 1)] * 2
        kinds = [[*convolved, of_values], gates] if len(layer.inputs) > 1 else [[*convolved, of_values, *gates]]
        found: DeltaNet = self._with(
            layer,
            heads=replace(heads, count=len(values[0]), key_count=len(keys[0])),
            inputs=tuple(self._into(*pair) for pair in zip(layer.inputs, map(_stacked, kinds), strict=True)),
            filters=self._slices(layer.filters, _stacked(convolved), axis=1),
            log_rates=self._slices(layer.log_rates, values),
            step_bias=self._slices(layer.step_bias, values),
            out=self._from_heads(layer.out, _stacked([of_values])),
        )
        return found

    def _mlp(self, layer: Mlp, *, summed: bool = True) -> Mlp:
        down, rows = self._from_hidden(layer.down.weight, 1 + layer.up.gated, summed=summed)
        return Mlp(self._into(layer.up, rows), replace(layer.down, weight=down, bias=self._first_only(layer.down.bias)))

    def _mixture(self, layer: Mixture) -> Mixture:
        """A rank adds its part of the shared expert to its part of the others, so one sum serves both."""
        down, rows = self._from_hidden(layer.down, 2 * layer.router.experts)
        found: Mixture = self._with(
            layer,
            up=self._rows(layer.up, rows),
            up_bias=self._slices(layer.up_bias, rows),
            down=down,
            down_bias=self._first_only(layer.down_bias),
            shared=layer.shared and self._mlp(layer.shared, summed=False),
        )
        return found

    def _into(self, layer: Projection, rows: _Indices) -> Projection:
        return replace(layer, weight=self._rows(layer.weight, rows), bias=self._slices(layer.bias, rows))

    def _from_heads(self, layer: Projection, columns: _Indices) -> Projection:
        weight, bias = _read(layer.weight), self._first_only(layer.bias)
        unit, order = _storage(weight)
        if order is None and all(cutting.are_whole(own, unit) for own in columns):
            return replace(layer, weight=self._columns(weight, columns, summed=True), bias=bias)
        mask = self._ranks.scatter(list(np.eye(self._count, dtype=NUMPY[weight.dtype])[..., None]))
        return _WholeProjection(self._whole(weight, summed=True), bias, mask=mask, run=int(columns[1][0]))

    def _from_hidden(self, matrix: Matrix, stacks: int, *, summed: bool = True) -> tuple[Matrix, _Indices]:
        """The shards of a projection from hidden units, and the rows for those units in each of `stacks` matrices.

        The units' order does not matter, so ranks take whole groups as they are stored, and whole tiles, which a GPU's
        fastest kernels need. Where those do not come out even, the last ranks are padded with units that are always 0.
        """
        weight = _read(matrix)
        inner, (unit, order) = weight.shape[1], _storage(weight)
        unit = unit if inner % TILE_COLUMNS else math.lcm(unit, TILE_COLUMNS)
        places = np.arange(inner + -inner % (unit * self._count)).reshape(self._count, -1)
        places[places >= inner] = -1
        units = places if order is None else np.where(places < 0, -1, order[places])
        rows = [np.where(own < 0, -1, own + inner * np.arange(stacks)[:, None]).reshape(-1) for own in units]
        return self._columns(weight, list(places), summed=summed), rows

    def _whole(self, matrix: Matrix, *, summed: bool = False) -> Matrix:
        array = _array(matrix)
        tensor = self._ranks.scatter([array] * self._count, summed=summed)
        release(array)
        return self._with(matrix, data=tensor) if isinstance(matrix, Quantized) else tensor

    def _rows(self, matrix: Matrix, rows: _Indices) -> Matrix:
        matrix = _read(matrix)
        array, columns = _array(matrix), matrix.shape[1]
        if not isinstance(matrix, Quantized):
            return self._scatter(array, [cutting.taken(array, own) for own in rows])
        forms, shards = zip(*(cutting.take_rows(matrix.format, array, columns, own) for own in rows), strict=True)
        form = next((form for form in forms if form != matrix.format), matrix.format)  # which then holds them all
        found: Matrix = self._with(
            matrix, data=self._scatter(array, shards), shape=(len(rows[0]), columns), format=form
        )
        return found

    def _columns(self, matrix: Matrix, places: _Indices, *, summed: bool) -> Matrix:
        array, (rows, columns) = _array(matrix), matrix.shape
        if not isinstance(matrix, Quantized):
            return self._scatter(array, [cutting.taken(array, own, axis=1) for own in places], summed)
        forms, shards = zip(*(cutting.take_columns(matrix.format, array, columns, own) for own in places), strict=True)
        data = self._scatter(array, shards, summed)
        return replace(matrix, data=data, shape=(rows, len(places[0])), format=forms[0], order=None)

    def _scatter(self, whole: Array, shards: Sequence[Array], summed: bool = False) -> Tensor:
        release(whole)
        return self._ranks.scatter(shards, summed=summed)

    def _slices(self, tensor: Tensor | None, indices: _Indices, axis: int = 0) -> Tensor | None:
        if tensor is None:
            return None
        return self._ranks.scatter([cutting.taken(tensor.numpy(), own, axis) for own in indices])

    def _first_only(self, bias: Tensor | None) -> Tensor | None:
        """A bias that the sum over the ranks must have just once."""
        if bias is None:
            return None
        values = bias.numpy()
        return self._ranks.scatter([values, *[np.zeros_like(values)] * (self._count - 1)])


def _read(matrix: Matrix) -> Matrix:
    return matrix._memory() if isinstance(matrix, Tensor) and isinstance(matrix._memory, partial) else matrix


def _array(matrix: Matrix) -> Array:
    return (matrix.data if isinstance(matrix, Quantized) else matrix).numpy()


def _storage(matrix: Matrix) -> tuple[int, Array | None]:
    """The fewest columns that can be taken from a matrix, and the order in which they are stored if not their own."""
    if not isinstance(matrix, Quantized):
        return 1, None
    return cutting.column_unit(matrix.format, matrix.shape[1]), cutting.stored_order(matrix.format)


def _deal(heads: int, ranks: int) -> _Indices:
    """Neighbouring heads for each rank. With more ranks than heads, neighbouring ranks have the same one."""
    return list(np.arange(heads).repeat(max(ranks // heads, 1)).reshape(ranks, -1))


def _delta_heads(heads: DeltaHeads, ranks: int) -> tuple[_Indices, _Indices]:
    """Each rank's value heads, and the key heads that those read."""
    if not heads.tiled:
        return _deal(heads.count, ranks), _deal(heads.key_count, ranks)
    each = max(heads.key_count // ranks, 1)
    values = np.arange(heads.count).reshape(-1, ranks, each).swapaxes(0, 1).reshape(ranks, -1)
    return list(values), list(values[:, :each] % heads.key_count)


def _stacked(kinds: Sequence[tuple[_Indices, int, int]]) -> _Indices:
    """Each rank's rows in a stack of kinds of heads. A kind is each rank's heads, the count of all, and their size."""
    parts, start = [], 0
    for chosen, count, size in kinds:
        parts.append((start + np.stack(chosen)[..., None] * size + np.arange(size)).reshape(len(chosen), -1))
        start += count * size
    return list(np.concatenate(parts, axis=1))

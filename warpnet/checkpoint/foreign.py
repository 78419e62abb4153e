"""Safetensors checkpoints whose integer weights GPTQ, AWQ or compressed-tensors packed.

In all three, `weight = (code - zero) * scale`, with a zero and a scale for each group of a row's columns. They differ
in how they pack codes and zeros into 32-bit words. Layers that a method left alone keep their ordinary tensors.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.folder import FP8_FORMATS
from warpnet.checkpoint.mapped import release
from warpnet.checkpoint.packed import Packed, PackedWeights
from warpnet.checkpoint.weights import map_weights, plain_name
from warpnet.core.dtypes import FLOATS, Array
from warpnet.errors import CheckpointError, UnsupportedError
from warpnet.formats.grouped import SLICE_COLUMNS, Fields, Grouped

_ORIGINAL = "load the original with quantize='int4'"
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight rows


class Method(NamedTuple):
    """What config.json says of the quantised layers."""

    name: str
    schemes: set[tuple[int, int]]
    """Each width of a code that a layer may have, with the columns in a group, or -1 for all of them."""
    reordered: bool = False
    """Whether a group's columns are scattered, which is called act-order."""
    symmetric: bool = False
    """Whether a layer's zeros may all be the middle code."""
    zero_shift: int = 0
    """What to add to a stored zero. The sum wraps around."""
    bytes_each: bool = False
    """Whether a code has a byte to itself, as in W8A8, and is not packed into words."""


def read_method(config: Config) -> Method:
    """The method, unless it has a setting that WarpNet does not apply."""
    own = config.section("quantization_config")
    if config.text("model_type") == "gpt2":
        raise config.unsupported("quantization_config", f"for GPT-2, {_ORIGINAL}")
    if (name := own.text("quant_method").lower()) == "compressed-tensors":
        return _compressed_tensors(own)
    if any(own.section("dynamic").values.values()):  # a pattern without settings only says which layers are packed
        raise own.unsupported("dynamic", _ORIGINAL)
    own.refuse(_ORIGINAL, "is_marlin_format", "rotation", "adapter")
    schemes = {(_bits(own, "bits", (4, 8) if name == "gptq" else (4,)), own.integer("group_size", 128, minimum=-1))}
    if name == "gptq":
        form = own.choice(own.alias("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        return Method("GPTQ", schemes, own.flag("desc_act", False), own.flag("sym", False), int(form == "gptq"))
    for key in ("version", "format", "checkpoint_format"):
        own.choice(key, ("gemm", "GEMM"), "gemm")
    if own.text("backend", "") == "llm-awq":
        raise own.unsupported("backend", _ORIGINAL)
    return Method("AWQ", schemes)


def _compressed_tensors(own: Config) -> Method:
    # The formats of FP8 are listed for the message, and never come here.
    bytes_each = own.choice("format", ("pack-quantized", "int-quantized", *FP8_FORMATS)) == "int-quantized"
    own.refuse(_ORIGINAL, "kv_cache_scheme", "transform_config")
    own.section("sparsity_config").choice("format", ("dense",), "dense")
    groups, schemes, reordered, symmetric = own.section("config_groups"), set(), True, False
    for group in map(groups.section, groups.values):
        # W8A8 rounds activations only so that they can meet its weights as integers. WarpNet leaves them unrounded.
        group.refuse(_ORIGINAL, "output_activations", *([] if bytes_each else ["input_activations"]))
        weights = group.section("weights")
        weights.choice("type", ("int",), "int")
        by_group = weights.choice("strategy", ("group", "channel", *["tensor"] * bytes_each)) == "group"
        schemes.add(
            (
                _bits(weights, "num_bits", (8,) if bytes_each else (4, 8)),
                weights.integer("group_size") if by_group else -1,
            )
        )
        reordered &= weights.values.get("actorder") in (True, "group", "dynamic")
        symmetric |= weights.flag("symmetric", True)
    return Method("compressed-tensors", schemes, reordered, symmetric, bytes_each=bytes_each)


def _bits(settings: Config, key: str, supported: tuple[int, ...]) -> int:
    if (bits := settings.integer(key)) not in supported:
        raise settings.unsupported(key, f"it reads {' or '.join(map(str, supported))} bits with this method")
    return bits


def foreign_weights(folder: Path, config: Config, prefixes: tuple[str, ...]) -> PackedWeights:
    """The folder's tensors, with those of each quantised layer as one packed matrix."""
    method, (source, arrays) = read_method(config), map_weights(folder)
    compressed = (_bytes, ".weight_scale") if method.bytes_each else (_compressed, ".weight_packed")
    unpack, suffix = {"GPTQ": (_gptq, ".qweight"), "AWQ": (_awq, ".qweight")}.get(method.name, compressed)
    layers = [name.removesuffix(suffix) for name in arrays if name.endswith(suffix)]
    if not layers:
        raise CheckpointError(f"{config.source} says that {method.name} quantised {source}, but no layer is packed")
    packed = {}
    for name in layers:
        layer = _Layer(source, arrays, name, method)
        packed[f"{name}.weight"] = unpack(layer)
        if layer.has("weight"):
            raise layer.damaged("is there both packed and unpacked")
    weights = PackedWeights(source, {**arrays, **packed}, prefixes, method.name)
    # AutoGPTQ gives zeros to the layers that have no bias.
    biases = [bias for name in layers if (bias := f"{name}.bias") in arrays and not arrays[bias].any()]
    weights.ignore(*(plain_name(bias, prefixes) for bias in biases))
    return weights


class _Layer(NamedTuple):
    """Takes one quantised layer's tensors out of `arrays`."""

    source: Path
    arrays: dict[str, Array]
    name: str
    method: Method

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.arrays

    def take(self, part: str, *shape: int | None, dtypes: tuple[str, ...] = ("int32",)) -> Array:
        """A size of None may be any."""
        if (array := self.arrays.pop(f"{self.name}.{part}", None)) is None:
            raise self.damaged(f"has no {part}")
        fits = array.ndim == len(shape) and all(
            size in (None, own) for size, own in zip(shape, array.shape, strict=True)
        )
        if not (fits and array.size and array.dtype.name in dtypes):
            raise self.damaged(f"has {part} of {array.dtype} {array.shape}, which does not fit its other tensors")
        return array

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: the {self.method.name} layer {self.name!r} {cause}; download it again")

    def packed(self, bits: int, columns: int, codes: Callable[[slice], Array], scales: Array, zeros: Array) -> Packed:
        """`codes` unpacks some rows. `scales` and `zeros` are `[rows, groups]`, and codes and zeros are unsigned."""
        (rows, groups), middle = scales.shape, 2 ** (bits - 1)
        sizes = [columns if size < 1 else min(size, columns) for width, size in self.method.schemes if width == bits]
        if (size := next((size for size in sizes if -(-columns // size) == groups), None)) is None:
            raise self.damaged(f"has {groups} groups of {bits}-bit codes in a row, unlike what config.json says")
        width = math.gcd(columns, size)  # where the last group is short, the others are cut into pieces that tile a row
        if width < size and width % SLICE_COLUMNS:
            raise UnsupportedError(
                f"{self.source}: {self.name!r} has a last group of {columns % size} columns, and the others {size}, "
                f"which are not both multiples of {SLICE_COLUMNS}; {_ORIGINAL}"
            )
        order, owners = self._order(columns, size), np.arange(0, columns, width) // size
        symmetric = bool((zeros == middle).all())
        kept = None if symmetric else zeros

        def read(part: slice) -> Fields:
            signed = (codes(part) - np.uint8(middle)).view(np.int8)
            signed = signed if order is None else signed.take(order, axis=1)
            scale = scales[part].take(owners, axis=1)
            if kept is None:
                return Fields(signed, scale)
            return Fields(signed, scale, None, -scale, kept[part].take(owners, axis=1).astype(np.int16) - middle)

        fields = ("scale",) if symmetric else ("scale", "offset", "offset_step")
        places = b"" if order is None else np.argsort(order).astype(np.int32).tobytes()
        name = f"{self.method.name} int{bits}"
        format = Grouped(name, -middle, middle - 1, width, width, fields, scales.dtype.name, places)
        return Packed((rows, columns), format, read)

    def _order(self, columns: int, size: int) -> Array | None:
        """The columns, sorted by their group, unless they are so already."""
        part, usual = "g_idx" if self.method.name == "GPTQ" else "weight_g_idx", np.arange(columns) // size
        if not (self.has(part) or self.method.reordered):
            return None
        groups = self.take(part, columns, dtypes=("int32", "int64"))
        if np.array_equal(groups, usual) or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], usual):
            raise self.damaged(f"has a {part} that does not put {size} columns in each group")
        return order


def _numbers(words: Array, bits: int) -> Array:
    """The numbers in each row of words, lowest bits first, as uint8."""
    packed = np.array(words, order="C").view(np.uint8)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), -1)


def _gptq(layer: _Layer) -> Packed:
    [(bits, _)] = layer.method.schemes
    words = layer.take("qweight", None, None)
    scales = layer.take("scales", None, words.shape[1], dtypes=FLOATS)
    zeros = _numbers(layer.take("qzeros", len(scales), -(-words.shape[1] * bits // 32)), bits).T
    zeros, middle = zeros[: words.shape[1]], 2 ** (bits - 1)
    # Some symmetric checkpoints name one version of the format and store the other's zeros.
    if layer.method.symmetric and any((zeros == stored).all() for stored in (middle - 1, middle)):
        zeros = np.broadcast_to(np.uint8(middle), zeros.shape)
    else:
        zeros = (zeros + np.uint8(layer.method.zero_shift)) & np.uint8(2**bits - 1)

    def codes(rows: slice) -> Array:
        return _numbers(_read(words, words[:, rows].T, last=rows.stop == words.shape[1]), bits)

    return layer.packed(bits, len(words) * 32 // bits, codes, scales.T, zeros)


def _awq(layer: _Layer) -> Packed:
    def unpack(words: Array) -> Array:
        return _numbers(words, 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER].reshape(len(words), -1).T

    def codes(rows: slice) -> Array:
        part = _read(words, words[:, rows.start // 8 : rows.stop // 8], last=rows.stop == scales.shape[1])
        return np.ascontiguousarray(unpack(part))

    words = layer.take("qweight", None, None)
    scales = layer.take("scales", None, 8 * words.shape[1], dtypes=FLOATS)
    return layer.packed(4, len(words), codes, scales.T, unpack(layer.take("qzeros", len(scales), words.shape[1])))


def _compressed(layer: _Layer) -> Packed:
    rows, columns = layer.take("weight_shape", 2, dtypes=("int32", "int64")).tolist()
    words, scales = layer.take("weight_packed", rows, None), layer.take("weight_scale", rows, None, dtypes=FLOATS)
    bits = next((bits for bits in (4, 8) if columns * bits == 32 * words.shape[1]), None)
    if bits is None:
        raise layer.damaged(f"has {columns} columns, which do not fill {words.shape[1]} words")
    zeros = np.broadcast_to(np.uint8(2 ** (bits - 1)), scales.shape)
    if layer.has("weight_zero_point") or not layer.method.symmetric:
        zeros = _numbers(layer.take("weight_zero_point", -(-rows * bits // 32), scales.shape[1]).T, bits).T[:rows]

    def codes(part: slice) -> Array:
        return _numbers(_read(words, words[part], last=part.stop == rows), bits)

    return layer.packed(bits, columns, codes, scales, zeros)


def _bytes(layer: _Layer) -> Packed:
    signed = layer.take("weight", None, None, dtypes=("int8",))
    rows, columns = signed.shape

    def by_row(part: str, dtypes: tuple[str, ...]) -> Array:
        """One value may stand for the whole matrix."""
        stored = layer.arrays.get(f"{layer.name}.{part}")
        shape = stored.shape if stored is not None and stored.size == 1 else (rows, None)
        values = layer.take(part, *shape, dtypes=dtypes)
        return np.broadcast_to(values.reshape(1, 1), (rows, 1)) if values.size == 1 else values

    scales = by_row("weight_scale", FLOATS)
    zeros = np.broadcast_to(np.uint8(128), scales.shape)
    if layer.has("weight_zero_point") or not layer.method.symmetric:
        zeros = by_row("weight_zero_point", ("int8",)).view(np.uint8) ^ np.uint8(128)
    if zeros.shape != scales.shape:
        raise layer.damaged(f"has {zeros.shape[1]} zeros and {scales.shape[1]} scales in a row")
    for part in ("input_scale", "input_zero_point"):
        layer.arrays.pop(f"{layer.name}.{part}", None)

    def codes(part: slice) -> Array:
        return _read(signed, signed[part], last=part.stop == rows).view(np.uint8) ^ 128

    return layer.packed(8, columns, codes, scales, zeros)


def _read(whole: Array, part: Array, *, last: bool) -> Array:
    """A copy of `part`. After the last, the file's pages under the `whole` tensor are let go."""
    copy = np.array(part, order="C")
    if last:
        release(whole)
    return copy

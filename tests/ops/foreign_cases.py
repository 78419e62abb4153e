"""Random matrices of every kind that other programs quantise, as a GPU holds them, with values worked out apart."""

from dataclasses import replace

import numpy as np

from warpnet.backends import get_backend
from warpnet.checkpoint.gguf.blocks import BLOCK_TYPES
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Quantized
from warpnet.formats.grouped import Fields, Grouped
from warpnet.formats.tiled import Tiled

_ZEROS = ("scale", "offset", "offset_step")
# A group of 1 is a whole row. A name with a plus stacks two kinds, as Q, K and V may be.
KINDS = {
    name: kind.format for name, kind in BLOCK_TYPES.items() if isinstance(kind.format, Grouped) and name[0] == "Q"
} | {
    "zeros-128": Grouped("", -8, 7, 128, 128, _ZEROS),
    "zeros-32": Grouped("", -8, 7, 32, 32, _ZEROS, "bfloat16"),
    "plain-32": Grouped("", -8, 7, 32, 32, floats="bfloat16"),
    "plain-128": Grouped("", -8, 7, 128, 128),
    "bytes-64": Grouped("", -128, 127, 64, 64, _ZEROS),
    "bytes-row": Grouped("", -128, 127, 1, 1, floats="float32"),
    "single-32": Grouped("", -8, 7, 32, 32, _ZEROS, "float32"),
    "act-order": Grouped("", -8, 7, 64, 64, _ZEROS, "bfloat16"),
}
SOURCES = [*KINDS, "Q4_K+Q6_K", "Q5_K+Q4_K", "Q5_0+Q8_0", "Q5_1+Q8_0", "Q6_K+Q8_0", "Q4_K+Q4_0", "zeros-128+plain-128"]


def columns_step(source):
    """What a matrix's columns must be a multiple of."""
    return max(8, *(KINDS[name].block for name in source.split("+")))


def _fields(random, form, rows, columns):
    """Random fields, with each weight's code, zero, scale and offset in float64."""
    size, codes = (
        columns**-0.5 / (form.high - form.low),
        random.integers(form.low, form.high + 1, (rows, columns), np.int8),
    )
    blocks, groups, given = (rows, columns // form.block), (rows, columns // form.group), {}

    def floats(low, high):
        return random.uniform(low, high, blocks).astype(NUMPY[form.floats])

    def spread(name, absent):
        values = given.get(name, np.full((rows, 1), absent)).astype(np.float64)
        return values.repeat(columns // values.shape[1], axis=1)

    if "scale_step" in form.fields:
        size, given["scale_step"] = (
            size / 32,
            random.integers(*(0, 64) if form.group == 32 else (-128, 128), groups, np.int8),
        )
    given["scale"] = floats(size, 3 * size) * random.choice([-1, 1] if form.low else [1], blocks).astype(
        NUMPY[form.floats]
    )
    if form.fields == _ZEROS:
        zeros, sign = random.integers(form.low + 1, form.high + 1, groups), int(random.choice([-1, 1]))
        given |= {"offset": given["scale"] * sign, "offset_step": (-sign * zeros).astype(np.int16)}
        return Fields(codes, **given), (codes, zeros.repeat(form.group, axis=1), spread("scale", 1), 0.0 * codes)
    if "offset" in form.fields:
        given["offset"] = floats(-1.5 * form.high * size, -0.5 * form.high * size)
    if "offset_step" in form.fields:
        given["offset_step"] = random.integers(0, 64, groups, np.int8)
    scale, offset = spread("scale", 1) * spread("scale_step", 1), spread("offset", 0) * spread("offset_step", 1)
    return Fields(codes, **given), (codes, 0 * codes, scale, offset)


def foreign_matrix(make, rows, columns, source):
    """The values and the `Quantized`. In 16 bits, the scale and the offset of the middle code are rounded too."""

    def rounded(x):
        return x.astype(np.float32).astype(NUMPY[make.dtype]).astype(np.float64)

    forms = [KINDS[name] for name in source.split("+")][:rows]
    forms = [replace(form, block=columns, group=columns) if form.block == 1 else form for form in forms]
    heights = [rows // 3 + 1, rows - rows // 3 - 1] if len(forms) == 2 else [rows]
    pieces, numbers = zip(
        *(_fields(make.random, *pair, columns) for pair in zip(forms, heights, strict=True)), strict=True
    )
    codes, zeros, scale, offset = (np.concatenate(parts).astype(np.float64) for parts in zip(*numbers, strict=True))
    grouped, upload = Grouped.holding(forms), get_backend(make.device).upload
    if make.dtype == "float32":
        values = rounded((codes - zeros) * scale + offset)
    else:
        middle = 0 if grouped.low else (grouped.high + 1) // 2
        values = rounded((codes - zeros - middle) * rounded(scale) + rounded(offset + middle * scale))
    order = None
    if source == "act-order":
        places = make.random.permutation(columns).astype(np.int32)
        values, grouped = values[:, places], replace(grouped, places=places.tobytes())
        order = upload(np.stack([np.argsort(places), places]).astype(np.int32))
    form = Tiled.of(grouped, columns)
    return values, Quantized(
        upload(np.concatenate([form.encode(each) for each in grouped.whole_bands(pieces) if len(each.codes)])),
        (rows, columns),
        form,
        make.dtype,
        order,
    )

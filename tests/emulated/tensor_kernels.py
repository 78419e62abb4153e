"""Stand-ins for the kernels of csrc/tensors/; see kernels.py."""

import math

import numpy as np

from warpnet.backends.cuda.interface.common import Dtype
from warpnet.backends.cuda.interface.tensors import REDUCE_THREADS, Function, Operator
from warpnet.core.dtypes import NUMPY


def _map(p):
    number, shape = np.int32 if p.dtype == "int32" else np.float32, p.shape[: p.rank] or (p.count,)
    assert math.prod(shape) == p.count > 0

    def operand(address, flat, strides):
        if not address:
            return np.full(shape, number(p.scalar))
        return p.view(address, shape, strides=None if flat else strides[: p.rank]).astype(number)

    x = operand(p.a, p.a_flat, p.a_strides)
    if p.combine:
        x = getattr(np, Operator(p.combine).name)(x, operand(p.b, p.b_flat, p.b_strides))
    if p.function:
        x = 1 / (1 + np.exp(-x)) if p.function == Function.sigmoid else getattr(np, Function(p.function).name)(x)
    p.write(p.out, p.activated(x) if p.activation else x, Dtype(p.out_dtype).name)


def _place(p):
    p.write(p.out, p.view(p.source, (p.count // p.width, p.width)), strides=(p.pitch, 1))


def _transpose(p):
    shape, strides = (*p.shape[: p.rank], p.rows, p.columns), (*p.strides[: p.rank], p.pitch, 1)
    out_strides, size = (*p.out_strides[: p.rank], 1, p.out_pitch), NUMPY[p.dtype].itemsize
    assert not p.in_sectors or not any(
        each % 16 for each in (p.out, *(size * s for s in (p.out_pitch, *p.out_strides)))
    )
    p.write(p.out, p.view(p.source, shape, strides=strides), strides=out_strides)


def _parts(p):
    assert REDUCE_THREADS % (p.across * p.along) == 0 and p.parts == -(-p.length // p.span)
    x = p.read(p.x, p.outer, p.length, p.inner)
    return [x[:, start : start + p.span] for start in range(0, p.length, p.span)]


def _reduce(p):
    parts = _parts(p)
    if p.name == "reduce_argmax":
        places = np.stack([part.argmax(1) + index * p.span for index, part in enumerate(parts)], 1)
        if p.earlier_places:
            places = np.take_along_axis(p.view(p.earlier_places, (p.outer, p.length, p.inner), "int32"), places, 1)
        p.write(p.places, places, "int32")
    if p.out:
        values = np.stack([part.sum(1) / p.divisor if p.name == "reduce_sum" else part.max(1) for part in parts], 1)
        p.write(p.out, values, Dtype(p.out_dtype).name)


def _scan(p):
    sums = [part.cumsum(1) for part in _parts(p)]
    totals = p.read(p.totals, p.outer, p.parts, p.inner, dtype="int32" if p.dtype == "int32" else "float32")
    for index in range(1, p.parts):
        sums[index] += totals[:, index - 1, None]
    p.write(p.out, np.concatenate(sums, 1))


def _rope(p):
    low, high = p.read(p.x, p.tokens, p.heads, 2, p.pairs).transpose(2, 0, 1, 3)
    angles = p.view(p.positions, (p.tokens, 1, 1), "int32") * p.view(p.frequencies, (p.pairs,), "float32")
    turned = (low + 1j * high) * np.exp(1j * angles)
    p.write(p.out, np.concatenate([turned.real, turned.imag], 2))


KERNELS = {function.__name__[1:]: function for function in (_map, _place, _transpose, _reduce, _scan, _rope)}

"""The checks of a tensor's arithmetic, views and reductions against float64 NumPy, in the manner of `cases.py`."""

import operator

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import warpnet as wn
from tests.ops.cases import _FLAG, _ROWS, _WIDTHS, _axes, _broadcasting_shapes, _cases, _of
from tests.ops.formulas import NOISE, Expected, assert_matches
from tests.ops.inputs import Inputs


def _operand(make, shape, whole):
    """Values and their tensor; int32 if `whole`."""
    values = make.normal(*shape, deviation=3)
    values = np.round(values) if whole else values
    return values, make.tensor(values, "int32" if whole else None)


def check_arithmetic(device, dtype, shapes, how, reflected=False, whole=False, seed=0, layout="plain"):
    """The second shape is None for a Python number."""
    label = f"arithmetic {locals()}"
    make, whole = Inputs(device, dtype, seed, layout), whole and how in ("add", "sub", "mul")
    values = [make.normal(*shape or ()) for shape in shapes][:: -1 if reflected else 1]
    if how in ("truediv", "pow"):  # a divisor or a base that keeps the result in float16's range
        values[how == "truediv"] = np.ceil(4 * abs(values[how == "truediv"]) + 1) / 4
    values = [np.round(99 * each) if whole else each for each in values]
    operands = [
        (int if whole else float)(each) if shape is None else make.tensor(each, "int32" if whole else None)
        for each, shape in zip(values, shapes[:: -1 if reflected else 1], strict=True)
    ]
    expected = getattr(operator, how)(*values)
    result = getattr(operator, how)(*operands)
    assert_matches(result, Expected(expected, NOISE * abs(expected)), "int32" if whole else dtype, label)


def check_function(device, dtype, name, shape, seed=0, layout="plain"):
    label = f"function {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(*shape, deviation=2)
    x = abs(x) + (x == 0) if name in ("log", "sqrt") else x.clip(-10, 10)
    expected = 1 / (1 + np.exp(-x)) if name == "sigmoid" else getattr(np, name)(x)
    assert_matches(getattr(wn.ops, name)(make.tensor(x)), Expected(expected, NOISE * abs(expected)), dtype, label)


def check_log_softmax(device, dtype, rows, width, first_axis=False, mean=0.0, seed=0, layout="plain"):
    label = f"log_softmax {locals()}"
    make, axis = Inputs(device, dtype, seed, layout), 0 if first_axis else -1
    x = make.normal(*_axes(rows), width, mean=mean, deviation=20)
    expected = x - np.logaddexp.reduce(x, axis, keepdims=True)
    result = wn.ops.log_softmax(make.tensor(x), axis)
    assert_matches(result, Expected(expected, NOISE * (1 + abs(expected))), dtype, label)


def check_select(device, dtype, view, whole=False, seed=0, layout="plain"):
    """`view` is a shape, and an index or a list of its axes in a new order."""
    label = f"select {locals()}"
    (shape, key), make = view, Inputs(device, dtype, seed, layout)
    x, tensor = _operand(make, shape, whole)
    result, expected = (tensor.permute(key), x.transpose(key)) if isinstance(key, list) else (tensor[key], x[key])
    assert_matches(result, Expected(expected), tensor.dtype, label)
    assert (result.numpy() == expected).all(), label


def check_concat(device, dtype, before, sizes, after, whole=False, seed=0, layout="plain"):
    label = f"concat {locals()}"
    make = Inputs(device, dtype, seed, layout)
    values, tensors = zip(*(_operand(make, (*before, size, *after), whole) for size in sizes), strict=True)
    result, expected = wn.ops.concat(tensors, -1 - len(after)), np.concatenate(values, len(before))
    assert_matches(result, Expected(expected), tensors[0].dtype, label)
    assert (result.numpy() == expected).all(), label


def check_reduce(device, dtype, along, mode, keepdims=False, whole=False, seed=0, layout="plain"):
    """`along` is a shape and an axis. Whole numbers have many equal maxima."""
    label = f"reduce {locals()}"
    (shape, axis), make = along, Inputs(device, dtype, seed, layout)
    axis = axis[0] if mode == "argmax" and isinstance(axis, tuple) else axis
    x, tensor = _operand(make, shape, whole and mode != "mean")
    expected = getattr(x, mode)(axis, keepdims=keepdims)
    slack = (
        NOISE * getattr(abs(x), mode)(axis, keepdims=keepdims) if mode == "mean" or (mode == "sum" and not whole) else 0
    )
    result = getattr(tensor, mode)(axis, keepdims=keepdims)
    assert_matches(result, Expected(expected, slack), "int32" if mode == "argmax" else tensor.dtype, label)


def check_cumsum(device, dtype, shape, axis, whole=False, seed=0, layout="plain"):
    label = f"cumsum {locals()}"
    x, tensor = _operand(Inputs(device, dtype, seed, layout), shape, whole)
    expected = Expected(x.cumsum(axis), 0 if whole else NOISE * abs(x).cumsum(axis))
    assert_matches(wn.ops.cumsum(tensor, axis), expected, tensor.dtype, label)


def check_rope(device, dtype, batch, tokens, heads, size, shared=False, reach=100, theta=1e4, seed=0, layout="plain"):
    """An angle is a float32 product of a float32 frequency, so it may be a few steps of float32 away."""
    label = f"rope {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(*_axes(batch), tokens, heads, size)
    positions = make.random.integers(-3, reach, (tokens,) if shared else x.shape[:-2])
    angles = positions[..., None, None] * theta ** (-np.arange(0, size, 2) / size)
    pairs = x[..., : size // 2] + 1j * x[..., size // 2 :]
    turned, slack = pairs * np.exp(1j * angles), NOISE * abs(pairs) * (1 + abs(angles))
    expected = Expected(np.concatenate([turned.real, turned.imag], -1), np.concatenate([slack, slack], -1))
    assert_matches(wn.ops.rope(make.tensor(x), make.tensor(positions, "int32"), theta=theta), expected, dtype, label)


_SMALL_SHAPES = st.lists(_of(3, 1, 2, 8, 9, 16), max_size=4).map(tuple)
# Long enough to be cut into parts or to need several tiles, and in whole vectors or not.
_LARGE_SHAPES = _of((70001,), (2, 40000), (9000, 3), (3000, 16), (72, 136), (2, 65, 130), (3, 5, 4099), (24, 3, 8, 16))
_SHAPES = _SMALL_SHAPES | _LARGE_SHAPES


def _views(shape):
    keys = arrays.basic_indices(shape, allow_newaxis=True) | st.permutations(range(len(shape)))
    return st.tuples(st.just(shape), keys)


def _along(shape):
    some = st.integers(-len(shape), len(shape) - 1) | arrays.valid_tuple_axes(len(shape), min_size=1) if shape else None
    return st.tuples(st.just(shape), st.none() if some is None else some | st.none())


ARITHMETIC = _cases(
    shapes=_broadcasting_shapes(_of(3, 2, 8, 17, 1, 0))
    | _WIDTHS.flatmap(lambda n: _of([(3, n), None], [(3, n), (n,)], [(3, n), (3, 1)], [(3, n), (3, n)])),
    how=_of("sub", "truediv", "pow", "add", "mul"),
    reflected=_FLAG,
    whole=_FLAG,
)
FUNCTION = _cases(name=_of("sigmoid", "exp", "log", "sqrt"), shape=st.tuples(_of(3, 1, 70), _WIDTHS))
LOG_SOFTMAX = _cases(rows=_ROWS, width=_WIDTHS | _of(20001), first_axis=_FLAG, mean=_of(0.0, 300.0))
SELECT = _cases(view=_SHAPES.flatmap(_views), whole=_FLAG)
_OTHER_AXES = _of((3,), (), (2, 4), (8,), (0,))
CONCAT = _cases(
    before=_OTHER_AXES, sizes=st.lists(_of(3, 1, 8, 16, 301, 0), min_size=1, max_size=3), after=_OTHER_AXES, whole=_FLAG
)
REDUCE = _cases(along=_SHAPES.flatmap(_along), mode=_of("sum", "mean", "max", "argmax"), keepdims=_FLAG, whole=_FLAG)
CUMSUM = _cases(shape=_SHAPES.filter(len), axis=_of(-1, 0), whole=_FLAG)
ROPE = _cases(
    batch=_of(2, 1, (), (2, 3), 0),
    tokens=_of(5, 1, 70),
    heads=_of(2, 1, 7),
    size=_of(64, 2, 26, 128),
    shared=_FLAG,
    reach=_of(100, 100_000),
    theta=_of(1e4, 5e5),
)

CHECKS = {
    "arithmetic": (check_arithmetic, ARITHMETIC, {"shapes": [(5, 24), (5, 1)], "how": "truediv"}),
    "function": (check_function, FUNCTION, {"name": "exp", "shape": (5, 24)}),
    "log_softmax": (check_log_softmax, LOG_SOFTMAX, {"rows": 5, "width": 64}),
    "select": (check_select, SELECT, {"view": ((9, 24), [1, 0])}),
    "concat": (check_concat, CONCAT, {"before": (3,), "sizes": [8, 5], "after": ()}),
    "reduce": (check_reduce, REDUCE, {"along": ((5, 24), 0), "mode": "sum"}),
    "cumsum": (check_cumsum, CUMSUM, {"shape": (5, 24), "axis": 1}),
    "rope": (check_rope, ROPE, {"batch": 2, "tokens": 5, "heads": 2, "size": 16}),
}

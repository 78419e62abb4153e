"""Functions of tensors. Each takes any leading dimensions and returns a new tensor of its input's dtype and device."""

import math
from collections.abc import Iterable

from warpnet.core import axes as _axes
from warpnet.core import checks as _checks
from warpnet.core import dtypes as _dtypes
from warpnet.core import ops as _ops
from warpnet.core import windows as _windows
from warpnet.core.operands import Heads, Norm, Scores, Sequences
from warpnet.core.tensor import Symbol, Tensor
from warpnet.core.windows import Sizes
from warpnet.errors import InputError, InputTypeError

__all__ = [
    "attention",
    "avg_pool2d",
    "concat",
    "conv1d",
    "conv2d",
    "cumsum",
    "embedding",
    "exp",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "linear",
    "log",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "relu",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "tanh",
]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, where `weight` is `[out, in]`.

    With `gated`, the weight's first half of rows is a gate and the second an up projection, and
    `activation(gate) * up` takes the activation's place.
    """
    return _ops.Linear(x, weight, bias, activation, residual, gated).run()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, broadcasting leading dimensions as NumPy does."""
    return _ops.Matmul(a, b).run()


def gelu(x: Tensor) -> Tensor:
    """The exact GELU, `x * (1 + erf(x / sqrt(2))) / 2`."""
    return _ops.Map(x, activation="gelu").run()


def gelu_tanh(x: Tensor) -> Tensor:
    """The tanh approximation of GELU, which GPT-2 uses."""
    return _ops.Map(x, activation="gelu_tanh").run()


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return _ops.Map(x, activation="relu").run()


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _ops.Map(x, activation="silu").run()


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _ops.Map(x, activation="tanh").run()


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _ops.Map(x, activation="sigmoid").run()


def exp(x: Tensor) -> Tensor:
    """The exponential."""
    return _ops.Map(x, activation="exp").run()


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return _ops.Map(x, activation="log").run()


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return _ops.Map(x, activation="sqrt").run()


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Softmax over an axis. A row of nothing but -inf gives zeros."""
    return _softmax(_ops.Softmax(x), axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of the softmax, which stays finite where the softmax is too small for the dtype."""
    return _softmax(_ops.Softmax(x, log=True), axis)


def _softmax(op: _ops.Softmax, axis: int) -> Tensor:
    op.check()
    if _axes.axis_of(op.name, axis, op.x.shape) == op.x.ndim - 1:
        return op.run()
    return _ops.Softmax(op.x.transpose(axis, -1), op.log).run().transpose(axis, -1)


def cumsum(x: Tensor, axis: int) -> Tensor:
    """Running sums along an axis."""
    axis = _axes.axis_of("cumsum", axis, _checks.tensor("cumsum", "x", x, _dtypes.PUBLIC).shape)
    return _ops.Cumsum(_axes.around(x, axis, axis + 1)).run().reshape(x.shape)


def concat(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one dtype, joined along an axis."""
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise InputTypeError(f"concat: expected a list of tensors, got {type(tensors).__name__}")
    if not (parts := tuple(tensors)):
        raise InputError("concat: the list of tensors is empty")
    shape = _checks.tensor("concat", "tensor 0", parts[0], _dtypes.PUBLIC).shape
    return _ops.Concat(parts, _axes.axis_of("concat", axis, shape)).run()


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5, *, residual: Tensor | None = None
) -> Tensor:
    """LayerNorm of `x + residual` over the last axis."""
    return _ops.Normalize(x, Norm("layer", eps, weight, bias), residual).run()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None) -> Tensor:
    """RMSNorm of `x + residual` over the last axis."""
    return _ops.Normalize(x, Norm("rms", eps, weight), residual).run()


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` that int32 `ids` name. The ids are read back to check their range."""
    op = _ops.Embed(((weight, ids),))
    op.check()
    if not isinstance(ids._memory, Symbol):  # warpnet.graph checks recorded ids at each replay
        _checks.ids_in_range("embedding", ids.numpy(), weight.shape[0])
    return op.run()


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None, window: int | None = None
) -> Tensor:
    """Scaled dot-product attention over `[batch, seq, heads, dim]`; `k` and `v` may have fewer heads.

    `scale` defaults to `1 / sqrt(dim)`. A query sees the keys less than `window` positions away, and if `causal` only
    those up to its own position. When the lengths differ, the last query lines up with the last key. A query that
    sees no key gives zeros.
    """
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        _checks.tensor("attention", name, tensor, min_ndim=3)
    if k.shape != v.shape or q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise InputError(
            f"attention: q {q.shape}, k {k.shape} and v {v.shape} must be [batch, seq, heads, dim] "
            "with one batch and dim, and k shaped like v"
        )
    rows = tuple(t.reshape(math.prod(t.shape[:-2]), t.shape[-2] * t.shape[-1]) for t in (q, k, v))
    heads = Heads(q.shape[-2], k.shape[-2], q.shape[-1])
    sequences = Sequences(math.prod(q.shape[:-3]))
    return _ops.Attention(rows, heads, sequences, Scores(scale, bool(causal), window)).run().reshape(q.shape)


def rope(x: Tensor, positions: Tensor, *, theta: float = 10_000.0) -> Tensor:
    """Rotary positions for `[batch, seq, heads, dim]`, whose int32 `positions` are `[seq]` or `[batch, seq]`.

    As in transformers' Llama, element `i` of each half of a head turns by `position / theta ** (2 * i / dim)` radians.
    """
    from warpnet.models.layers.rope import frequencies

    *tokens, heads, size = _checks.tensor("rope", "x", x, min_ndim=3).shape
    shape = _checks.tensor("rope", "positions", positions, ("int32",), min_ndim=1).shape
    _checks.finite("rope", "theta", theta, minimum=1)
    if size % 2 or shape[-1] != tokens[-1] or _checks.broadcast("rope", shape, tuple(tokens)) != tuple(tokens):
        raise InputError(
            f"rope: x {x.shape} must be [batch, seq, heads, dim] with an even dim, "
            f"and positions {shape} must be [seq] or [batch, seq]"
        )
    each = _axes.broadcast(positions, tuple(tokens)).flatten()
    speeds = x._backend.upload(frequencies(float(theta), size))
    return _ops.Rope(x.reshape(each.size, heads, size), each, speeds).run().reshape(x.shape)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
) -> Tensor:
    """PyTorch's convolution of `[batch, in, length]` with a weight `[out, in / groups, size]`, and an activation."""
    slide = stride, padding, dilation
    return _windows.with_channels_last(
        "conv1d", x, 1, lambda images: _windows.convolve(1, images, weight, bias, slide, groups, activation)
    )


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
) -> Tensor:
    """The same of `[batch, in, height, width]`, with a weight `[out, in / groups, height, width]`."""
    slide = stride, padding, dilation
    return _windows.with_channels_last(
        "conv2d", x, 2, lambda images: _windows.convolve(2, images, weight, bias, slide, groups, activation)
    )


def max_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of `[batch, channels, height, width]`. `stride` defaults to `kernel_size`."""
    return _windows.by_planes(
        "max_pool2d", x, lambda planes: _windows.pool(planes, "max", kernel_size, stride, padding, dilation, ceil_mode)
    )


def avg_pool2d(x: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    return _windows.by_planes(
        "avg_pool2d", x, lambda planes: _windows.pool(planes, "mean", kernel_size, stride, padding)
    )

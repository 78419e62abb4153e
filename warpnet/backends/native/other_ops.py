"""The lowerings of the ops that a plain text encoder does without."""

from collections.abc import Callable
from typing import Any

from warpnet.backends.native.operands import ACTIVATION_CODES, Call, Describe, Params, is_readable
from warpnet.core import dtypes
from warpnet.core.ops import Feed, Map, Op, Sample
from warpnet.core.ops.convolve import Convolve, PoolWindows, Slide
from warpnet.core.ops.delta import L2_EPS, GatedDelta
from warpnet.core.ops.experts import Clamp, Experts
from warpnet.core.ops.gates import ApplyGates, DropGates
from warpnet.core.ops.post_norm import PostNorm
from warpnet.core.paging import TokenHistory
from warpnet.core.tensor import Shape, Tensor

_COMBINE_CODES = {None: 0, "add": 1, "multiply": 2}


def has_kernel(op: Op, result_dtype: str) -> bool:
    """Whether it is one of these ops, with operands that a kernel reads."""
    if isinstance(op, Map):
        in_floats = op.x.dtype in dtypes.FLOATS and result_dtype in dtypes.FLOATS
        broadcasts = isinstance(op.other, Tensor) and op.other.shape != op.x.shape
        return in_floats and not broadcasts and op.combine in _COMBINE_CODES and op.activation in ACTIVATION_CODES
    return is_readable(op.up) and is_readable(op.down) if isinstance(op, Experts) else type(op) in LOWERINGS


def _map(op: Map, out: Tensor, describe: Describe) -> Call:
    other, number = (op.other, None) if isinstance(op.other, Tensor) else (None, op.other)
    codes = _COMBINE_CODES[op.combine], ACTIVATION_CODES[op.activation]
    return Call("map", (*map(describe.data, (op.x, other, out)), number, *codes, out.size))


def _windows(x: Tensor, out: Tensor, window: Shape, slide: Slide) -> Params:
    axes = zip(x.shape[1:3], out.shape[1:3], window, slide.stride, slide.before, slide.dilation, strict=True)
    return x.shape[0], x.shape[3], *axes


def _convolve(op: Convolve, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.x, op.bias, op.residual, out))
    weight = describe.matrix(op.weight.reshape(op.weight.shape[0], -1))
    windows = _windows(op.x, out, op.weight.shape[1:3], op.slide)
    return Call("convolve", (*tensors, weight, windows, ACTIVATION_CODES[op.activation], op.groups, op.x.size))


def _pool_windows(op: PoolWindows, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.x, out))
    return Call("pool_windows", (*tensors, _windows(op.x, out, op.window, op.slide), op.mode != "max"))


def _experts(op: Experts, out: Tensor, describe: Describe) -> Call:
    router = op.router
    tensors = op.x, router.bias, router.scales, op.up_bias, op.down_bias, op.shared, op.residual, out
    gate = (None, op.activation) if isinstance(op.activation, Clamp) else (ACTIVATION_CODES[op.activation], None)
    params = (
        *map(describe.data, tensors),
        *map(describe.matrix, (router.weight, op.up, op.down)),
        *map(describe.norm, (router.norm or op.pre_norm, op.pre_norm)),
        *gate,
        *(out.shape[0], router.experts, router.active, bool(router.renormalize)),
    )
    return Call("experts", params)


def _gated_delta(op: GatedDelta, out: Tensor, describe: Describe) -> Call:
    heads, x, last = op.heads, op.inputs[0], op.inputs[-1]
    kept: Params = (None,) * 9
    if state := op.state:
        slots, layers, _, record_size = state.pool.shape
        tensors = map(describe.data, (state.pool, state.lengths, state.slots))
        kept = *tensors, slots, layers, record_size, state.layer, state.most_drafts, state.drafts
    params = (
        describe.columns(x, 0),
        describe.columns(last, last.shape[1] - 2 * heads.count),
        *map(describe.data, (op.filters, op.log_rates, op.step_bias, out)),
        describe.sequences(op.sequences),
        describe.norm(op.norm),
        *(out.shape[0], heads.count, heads.key_count, heads.size, heads.key_size, heads.taps, bool(heads.tiled)),
        L2_EPS,
        *kept,
    )
    return Call("gated_delta", params)


def _gates(op: DropGates | ApplyGates, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.projected, op.mixed if isinstance(op, ApplyGates) else None, out))
    return Call("gates", (*tensors, describe.heads(op.heads), out.shape[0]))


def _post_norm(op: PostNorm, out: Tensor, describe: Describe) -> Call:
    tensors, width = map(describe.data, (op.x, op.residual, out)), out.shape[-1]
    return Call("post_norm", (*tensors, describe.norm(op.norm), out.size // width, width, op.scale))


def _history(history: TokenHistory, describe: Describe) -> Params:
    return describe.data(history.tokens), describe.block_table(history.table), history.tokens.shape[0]


def _feed(op: Feed, out: Tensor, describe: Describe) -> Call:
    return Call("feed", (_history(op.history, describe), describe.data(op.ids), describe.data(out), op.rows))


def _sample(op: Sample, out: Tensor, describe: Describe) -> Call:
    outputs = (op.outputs.rows, op.outputs.targets) if op.outputs else (None, None)
    biases = (op.biases.starts, op.biases.entries) if op.biases else (None, None)
    tensors = map(describe.data, (op.logits, op.parameters, *outputs, *biases, op.masks, out))
    sizes = *op.logits.shape, op.biases.entries.shape[0] if op.biases else 0
    return Call("sample", (_history(op.history, describe), *tensors, *sizes))


LOWERINGS: dict[type[Op], Callable[[Any, Tensor, Describe], Call]] = {
    Map: _map,
    Convolve: _convolve,
    PoolWindows: _pool_windows,
    Experts: _experts,
    GatedDelta: _gated_delta,
    DropGates: _gates,
    ApplyGates: _gates,
    PostNorm: _post_norm,
    Feed: _feed,
    Sample: _sample,
}

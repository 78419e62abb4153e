"""Lowers `Convolve` to an implicit GEMM, and `PoolWindows` and `Pixels`."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import Activation
from warpnet.backends.cuda.interface.convolution import (
    CONV_MOST_SPLITS,
    CONV_TILES,
    AxisParams,
    ConvParams,
    ConvTile,
    PixelParams,
    StackParams,
    WindowParams,
)
from warpnet.backends.cuda.interface.gemm import GEMM_SLICE
from warpnet.backends.cuda.launch import Launch, is_aligned, is_constant, present, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.ops import Convolve, Pixels, PoolWindows
from warpnet.core.ops.convolve import Pair, Slide
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError

_MOST_PLACES = 2**31 - 1024  # the kernels count them in 32 bits, a tile beyond the last
_SPLIT_CLOCKS = 900
_LEAST_TILED_OUTPUTS = 8  # of a group


class Conv(NamedTuple):
    """A convolution as a GEMM of `m` places by `n` outputs, in `slices` steps of k."""

    m: int
    n: int
    slices: int
    residual: bool


class ConvPlan(NamedTuple):
    """A Hopper kernel, and the blocks that walk its tiles."""

    tile: ConvTile
    blocks: int
    splits: int = 1


def conv_plans(problem: Conv, target: Target) -> list[ConvPlan]:
    """Every kernel and schedule that gives the right answer. Two blocks of one warpgroup share an SM."""
    plans = []
    for tile in CONV_TILES:
        tiles = _tiles(problem, tile)
        plans.append(ConvPlan(tile, min(tiles, target.multiprocessors * (2 if tile.warpgroups == 1 else 1))))
        for splits in (2, 4, CONV_MOST_SPLITS) if tile.splits else ():
            if splits <= problem.slices and tiles * splits <= 2 * target.cluster_room[splits]:
                plans.append(ConvPlan(tile, tiles * splits, splits))
    return plans


def _tiles(problem: Conv, tile: ConvTile) -> int:
    return ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n)


def _cost(plan: ConvPlan, problem: Conv, target: Target) -> float:
    """The clocks of the busiest SM, with constants fitted to an H100's times."""
    tile = plan.tile
    turns, area = ceil_div(_tiles(problem, tile) * plan.splits, target.multiprocessors), tile.m * tile.n
    main_loop = ceil_div(problem.slices, plan.splits) * max(area / 32, 2 * GEMM_SLICE * (tile.m + tile.n) / 66)
    epilogue = area / (9 if problem.residual else 13)
    if plan.splits > 1:
        return turns * main_loop + epilogue + _SPLIT_CLOCKS + 50 * plan.splits
    if tile.pingpong:
        return turns * max(main_loop, epilogue) + min(main_loop, epilogue) + 500
    return turns * (main_loop + epilogue / (2 if tile.warpgroups > 1 else 1)) + (1000 if tile.warpgroups > 1 else 0)


@lru_cache(maxsize=4096)
def choose_conv(problem: Conv, target: Target) -> ConvPlan:
    """The plan that should be fastest."""
    return min(conv_plans(problem, target), key=lambda plan: _cost(plan, problem, target))


@lowers(Convolve)
def _convolve(lowering: Lowering, op: Convolve, out: Tensor) -> None:
    outputs, *window, channels = op.weight.shape
    down, across = _axes(op.x, out, (window[0], window[1]), op.slide)
    params = ConvParams(
        x=op.x,
        weight=op.weight,
        bias=op.bias,
        residual=op.residual,
        out=out,
        images=out.shape[0],
        down=down,
        across=across,
        channels=channels,
        outputs=outputs // op.groups,
        groups=op.groups,
        activation=Activation[op.activation or "none"],
    )
    in_vectors = channels % 8 == 0 and is_aligned(op.x) and is_aligned(op.weight)
    if op.groups > 1 and (params.outputs < _LEAST_TILED_OUTPUTS or not (in_vectors or out.dtype == "float32")):
        return lowering.emit(Launch(f"conv_direct.{out.dtype}", params))
    if out.dtype == "float32":
        return lowering.emit(Launch("conv_simt.float32", params))

    if op.groups == 1 and _gains_by_stacking(op):
        _read_stacked(lowering, op, params)
    elif not in_vectors:
        params.x, params.weight = padded = [_stacked(lowering, each, each.shape[1:3]) for each in (op.x, op.weight)]
        params.down, params.across = _axes(padded[0], out, (window[0], window[1]), op.slide)
        params.channels = padded[0].shape[3]
    suits_tma = op.groups == 1 and outputs % 8 == 0 and _in_reach(params.down) and _in_reach(params.across)
    if not (lowering.target.hopper and suits_tma and all(map(is_aligned, present(op.bias, op.residual, out)))):
        return lowering.emit(Launch(f"conv_mma.{out.dtype}", params))

    problem = Conv(out.size // outputs, outputs, _slices(params), op.residual is not None)
    plan = choose_conv(problem, lowering.target)
    params.blocks, params.splits, params.backwards = plan.blocks, plan.splits, lowering.backwards()
    params.weight_is_constant = lowering.in_graph and params.weight is op.weight and is_constant(op.weight)
    lowering.emit(Launch(f"{plan.tile.kernel}.{out.dtype}", params, stores_by_tma=True))


@lowers(PoolWindows)
def _pool_windows(lowering: Lowering, op: PoolWindows, out: Tensor) -> None:
    (images, *_, channels), (down, across) = out.shape, _axes(op.x, out, op.window, op.slide)
    params = WindowParams(
        x=op.x, out=out, images=images, down=down, across=across, channels=channels, mean=op.mode == "mean"
    )
    lowering.emit(Launch(f"windows.{out.dtype}", params))


@lowers(Pixels)
def _pixels(lowering: Lowering, op: Pixels, out: Tensor) -> None:
    params = PixelParams(
        pixels=op.pixels,
        scale=op.scale,
        offset=op.offset,
        out=out,
        count=out.size,
        channels=out.shape[3],
        are_bytes=op.pixels.dtype == "uint8",
    )
    lowering.emit(Launch(f"pixels.{out.dtype}", params))


def _axes(x: Tensor, out: Tensor, window: Pair, slide: Slide) -> list[AxisParams]:
    if math.prod(out.shape[:3]) > _MOST_PLACES:
        raise UnsupportedError(f"a GPU slides a window over at most {_MOST_PLACES:,} places; use a smaller batch")
    return [
        AxisParams(
            size=x.shape[1 + axis],
            pitch=math.prod(x.shape[2 + axis :]),
            places=out.shape[1 + axis],
            window=window[axis],
            stride=slide.stride[axis],
            dilation=slide.dilation[axis],
            before=slide.before[axis],
        )
        for axis in (0, 1)
    ]


def _slices(params: ConvParams) -> int:
    return params.down.window * params.across.window * ceil_div(params.channels, GEMM_SLICE)


def _in_reach(axis: AxisParams) -> bool:
    """TMA keeps the first and last places as 8-bit distances from the image's edges, and a window's span in 8 bits."""
    last = (axis.places - 1) * axis.stride - axis.before - axis.size + 1
    return axis.stride <= 8 and axis.before <= 128 and -128 <= last < 128 and (axis.window - 1) * axis.dilation < 256


def _gains_by_stacking(op: Convolve) -> bool:
    """Whether a pixel's channels fill under half of a slice of k, and the window is a solid block of several."""
    _, height, width, channels = op.weight.shape
    solid = op.slide.dilation == (1, 1) and op.slide.stride[0] <= height
    return 2 * channels < GEMM_SLICE and width > 1 and solid


def _read_stacked(lowering: Lowering, op: Convolve, params: ConvParams) -> None:
    """Make a whole line of the window one pixel, in a padded copy of `x` that is no larger than it has to be.

    The lines that one stride passes become channels. Each place's line of the window is then a run of memory, which
    the kernels read as a pixel that overlaps its neighbours. ResNet's first layer takes 4 slices instead of 49.
    """
    (lines, step), down, across = op.slide.stride, params.down, params.across
    depth = round_up(lines * params.channels, 8)
    window = ceil_div(down.window, lines), round_up(across.window, 1 if GEMM_SLICE % depth else GEMM_SLICE // depth)
    size = down.places + window[0] - 1, (across.places - 1) * step + window[1]
    params.weight = _stacked(lowering, op.weight, window, lines)
    params.x = _stacked(lowering, op.x, size, lines, op.slide.before)
    params.down = replace(down, size=size[0], pitch=size[1] * depth, window=window[0], stride=1, before=0)
    params.across = AxisParams(size=across.places, pitch=step * depth, places=across.places, window=1)
    params.channels = window[1] * depth


def _stacked(lowering: Lowering, x: Tensor, size: tuple[int, ...], lines: int = 1, before: Pair = (0, 0)) -> Tensor:
    images, height, width, channels = x.shape
    out = scratch(x, (images, *size, round_up(lines * channels, 8)))
    params = StackParams(
        x=x,
        out=out,
        images=images,
        height=height,
        width=width,
        channels=channels,
        top=before[0],
        left=before[1],
        lines=lines,
        out_height=size[0],
        out_width=size[1],
        depth=out.shape[3],
    )
    lowering.emit(Launch("stack", params))
    return out

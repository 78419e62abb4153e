"""ResNet-50's convolutions against cuDNN, the whole model against tuned PyTorch, and tensor ops against a copy."""

import json
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import warpnet as wn
from benchmarks.checkpoints.encoders import random_checkpoint
from benchmarks.harness import operands, timing
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare, compare_flops
from benchmarks.peers.encoder_comparison import Comparison
from benchmarks.peers.tuned_resnet import resnet
from warpnet.core.ops.convolve import Convolve, Slide

_SIDE, _CONV_BATCH = 224, 64
_LABELS = [f"LABEL_{index}" for index in range(1000)]
# Images of the model's size go to the device as they are, as the peer's do.
_PREPROCESSOR = {"image_processor_type": "ConvNextImageProcessor", "size": _SIDE, "crop_pct": 1.0}


class _Conv(NamedTuple):
    side: int
    channels: int
    outputs: int
    window: int
    stride: int = 1

    def __str__(self) -> str:
        return f"{self.window}x{self.window}/{self.stride}, {self.channels} to {self.outputs} at {self.side}²"


def _convolutions() -> list[_Conv]:
    """Each distinct one of ResNet-50."""
    found, side, width = [_Conv(_SIDE, 3, 64, 7, 2)], 56, 64
    for inner, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        found += [_Conv(side, width, inner, 1), _Conv(side, inner, inner, 3, stride)]
        found.append(_Conv(side, width, 4 * inner, 1, stride))
        side, width = side // stride, 4 * inner
        found += [_Conv(side, inner, width, 1), _Conv(side, width, inner, 1), _Conv(side, inner, inner, 3)]
    return list(dict.fromkeys(found))


class _TensorOp(NamedTuple):
    """A function that WarpNet and PyTorch spell alike, unless `pytorch` is given. Its first tensor takes 100 MB."""

    shapes: list[tuple[int, ...]]
    function: Callable[..., Any]
    pytorch: Callable[..., torch.Tensor] | None = None


_MATRIX, _ODD, _IMAGES = (12288, 4096), (7071, 7071), (64, 256, 56, 56)
_TENSOR_OPS = {
    "x - y": _TensorOp([_MATRIX, _MATRIX], lambda x, y: x - y),
    "x / 3": _TensorOp([_ODD], lambda x: x / 3),
    "x + row": _TensorOp([_MATRIX, _MATRIX[1:]], lambda x, row: x + row),
    "x * channel": _TensorOp([_IMAGES, (256, 1, 1)], lambda x, gain: x * gain),
    "exp": _TensorOp([_MATRIX], wn.ops.exp, torch.exp),
    "x[:, 1:]": _TensorOp([_MATRIX], lambda x: x[:, 1:]),
    "sum of all": _TensorOp([_MATRIX], lambda x: x.sum()),
    "sum of columns": _TensorOp([_MATRIX], lambda x: x.sum(0)),
    "mean of rows": _TensorOp([_ODD], lambda x: x.mean(1)),
    "max of rows": _TensorOp([_MATRIX], lambda x: x.max(1), lambda x: x.amax(1)),
    "argmax of logits": _TensorOp([(1000, 50257)], lambda x: x.argmax(1)),
    "transpose": _TensorOp([_MATRIX], lambda x: x.T),
    "transpose, odd sizes": _TensorOp([_ODD], lambda x: x.T),
    "channels last": _TensorOp([_IMAGES], lambda x: x.permute(0, 2, 3, 1)),
    "heads first": _TensorOp([(24, 512, 32, 128)], lambda x: x.transpose(1, 2)),
}


def cases(setup: Setup) -> list[Case]:
    """Each batch of the whole model compiles in a process of its own."""
    group = f"ResNet-50's convolutions at batch {_CONV_BATCH}"
    return [
        *(Case(group, str(conv), partial(_measure_conv, conv), operands.start) for conv in _convolutions()),
        *(Case("Tensor ops on 100 MB", name, partial(_measure_op, name), operands.start) for name in _TENSOR_OPS),
        *(
            Case(
                f"ResNet-50 at batch {batch}",
                f"{batch} x {_SIDE} x {_SIDE}",
                partial(_measure_model, setup, batch),
                partial(_prepare_model, setup, batch),
                process=str(batch),
                limit_s=60,
            )
            for batch in (1, 64)
        ),
    ]


def _measure_conv(conv: _Conv) -> Figures:
    """Both sides read and write channels last, and cuDNN has tried its kernels first."""
    torch.backends.cudnn.benchmark = True
    padding, k = (conv.window // 2,) * 2, conv.window**2 * conv.channels
    shapes = (_CONV_BATCH, conv.side, conv.side, conv.channels), (conv.outputs, conv.window, conv.window, conv.channels)
    slide = Slide((conv.stride, conv.stride), padding, padding)

    def cudnn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y = functional.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), None, conv.stride, padding)
        return y.permute(0, 2, 3, 1)

    def reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            return cudnn(x, weight)

    inputs = operands.Operands(*shapes, deviations={1: k**-0.5}, dtype=torch.float16)
    times = inputs.race(lambda x, weight: Convolve(x, weight, None, slide).run(), reference, {"cuDNN": cudnn})
    return compare_flops(times, 2 * _CONV_BATCH * (conv.side // conv.stride) ** 2 * conv.outputs * k)


def _measure_op(name: str) -> Figures:
    """Against the time that a copy takes to move as many bytes."""
    op = _TENSOR_OPS[name]
    inputs = operands.Operands(*op.shapes, dtype=torch.float16)
    inputs.check(op.function, op.pytorch or op.function)
    ours, size = inputs.warpnet(op.function), math.prod(op.shapes[0])
    source, target = (torch.randn(size, dtype=torch.float16, device="cuda") for _ in range(2))
    times = timing.device_times({WARPNET: ours, "copy bandwidth": lambda: target.copy_(source)})
    moved = 2 * sum(map(math.prod, op.shapes)) + ours().nbytes  # type: ignore[attr-defined]
    times["copy bandwidth"] *= moved / (4 * size)
    return compare("µs", times, f"{moved / times[WARPNET] / 1e6:.2f} TB/s")


@cache
def _prepare_model(setup: Setup, batch: int) -> tuple[Comparison, Any]:
    reference, folder = random_checkpoint(
        "ResNetForImageClassification", setup.scratch, _settle, id2label=dict(enumerate(_LABELS))
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR))
    model = wn.load(folder, device="cuda", dtype="float16")
    pixels = np.random.default_rng(0).integers(256, size=(batch, _SIDE, _SIDE, 3), dtype=np.uint8)
    scaled = torch.from_numpy(pixels).to("cuda").permute(0, 3, 1, 2) / 127.5 - 1
    expected = reference(pixel_values=scaled).logits.softmax(-1).cpu().numpy()
    return Comparison(resnet(reference), pixels, expected), model


def _settle(model: Any) -> None:
    """Make each block add little to its input, as a trained one does; otherwise the values double at every block."""
    for name, parameter in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            parameter *= 0.2


def _measure_model(setup: Setup, batch: int) -> Figures:
    comparison, model = _prepare_model(setup, batch)
    for _ in range(3):  # the first call builds the graph, and later ones replay it
        answers = model.classify(comparison.inputs, top_k=len(_LABELS))
        comparison.check(WARPNET, np.array([[answer[label] for label in _LABELS] for answer in answers], np.float32))
    times = comparison.race(partial(model.classify, top_k=5), {})
    return compare("ms", times, f"{1000 * batch / times[WARPNET]:,.0f} images/s")

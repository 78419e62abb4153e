"""ResNet in PyTorch, for `tuned_encoder.Tuned`: float16, channels last, with batch norms folded and cuDNN tuned."""

import copy
from typing import Any

import torch
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.peers.tuned_encoder import Forward


def resnet(reference: Any) -> Forward:
    """From uint8 pixels `[batch, height, width, 3]` to float32 class probabilities, with transformers' weights."""
    torch.backends.cudnn.benchmark = True
    model = copy.deepcopy(reference)
    for layer in [layer for layer in model.modules() if hasattr(layer, "normalization")]:
        layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()
    model = model.half().to(memory_format=torch.channels_last).requires_grad_(False)
    stem = model.resnet.embedder
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        x = stem((pixels.permute(0, 3, 1, 2) / 127.5 - 1).half())
        for block in blocks:
            x = block(x)
        return model.classifier(x.mean((2, 3))).float().softmax(-1)

    return forward

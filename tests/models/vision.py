"""The inputs behind tests/data/vision, which its `make.py` shares with the tests."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

FOLDER = Path(__file__).parents[1] / "data" / "vision"
TINY = ("resnet", "resnet-basic", "resnet-warped", "dinov2", "dinov2-gated", "clip", "clip-early", "siglip")
REAL = ("microsoft/resnet-50", "facebook/dinov2-small")
TEXTS = ["a cat", "A  CAT, 42 dogs!\n", "", "it's caf\u00e9 and/or tea", "one <|endoftext|> two"]


def scene(height, width):
    """Waves and a disc, in colour."""
    y, x = np.mgrid[:height, :width] / max(height, width)
    waves = [np.sin(40 * (x + turn * y) + turn) * np.cos(9 * y * turn) for turn in (1, 2, 3)]
    disc = (x - 0.4) ** 2 + (y - 0.3) ** 2 < 0.04
    return Image.fromarray(np.where(disc[..., None], (250, 30, 60), 127 + 127 * np.dstack(waves)).astype(np.uint8))


def pictures():
    """Pillow's versions resize a much taller one differently."""
    return [scene(50, 71), scene(64, 57), scene(16, 16)]


def _images(nn):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 5, stride=2, padding=2, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, (2, 3), padding="same", dilation=(1, 2), groups=8), nn.Dropout(0.2)),
        *(nn.BatchNorm2d(8, eps=0.1, affine=False), nn.SiLU(), nn.AvgPool2d((2, 3), 1, (1, 0))),
        *(nn.Conv2d(8, 6, 1, groups=2), nn.BatchNorm2d(6), nn.MaxPool2d(2, ceil_mode=True), nn.Sigmoid()),
        *(nn.AdaptiveAvgPool2d((3, 2)), nn.Identity(7), nn.Flatten(), nn.Linear(36, 4)),
    )


def _one_image(nn):
    pools = nn.MaxPool2d(2, 3, 1, dilation=2, ceil_mode=True), nn.AdaptiveAvgPool2d((2, None)), nn.Softmax(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding="valid"), *pools)


def _signals(nn):
    return nn.Sequential(nn.Conv1d(5, 16, 3, padding=1), nn.GELU(), nn.Conv1d(16, 6, 4, 2, 3, 2, 2))


# Each builds the same network from `torch.nn` or `warpnet.nn`, and has the shape of an input.
NETWORKS = {
    "images": (_images, (2, 3, 29, 34)),
    "one image": (_one_image, (2, 13, 12)),
    "signals": (_signals, (2, 5, 21)),
}


@cache
def answers(name):
    """What transformers or PyTorch gave for this model."""
    stored = load_file(FOLDER / "answers.safetensors")
    return {key.removeprefix(f"{name}/"): value for key, value in stored.items() if key.startswith(f"{name}/")}

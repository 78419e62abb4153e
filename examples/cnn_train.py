"""Train the CNN that cnn.py runs: it names the shape in a small, noisy picture. Needs PyTorch; takes half a minute.

python examples/cnn_train.py [OUTPUT.safetensors]
"""

import sys
from pathlib import Path

import numpy as np

WEIGHTS = Path(__file__).with_name("cnn.safetensors")
SHAPES = ("disc", "square", "triangle", "cross")
SIDE = 24
STEPS = 500


def network(nn):
    """The same lines build it from `torch.nn` and from `warpnet.nn`."""
    layers = []
    for channels, out in (1, 8), (8, 16), (16, 32):
        layers += [nn.Conv2d(channels, out, 3, padding=1, bias=False), nn.BatchNorm2d(out), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, len(SHAPES)))


def pictures(count, random):
    """Grey pictures `[count, 1, SIDE, SIDE]` of shapes of any size and place, and which shape each is."""
    shape, radius = random.integers(len(SHAPES), size=count), random.uniform(5, 8, (count, 1, 1))
    y, x = (np.mgrid[:SIDE, :SIDE][:, None] - random.uniform(8, SIDE - 8, (2, count, 1, 1))) / radius
    square = np.maximum(abs(x), abs(y)) < 1
    masks = x * x + y * y < 1, square, square & (2 * abs(x) < y + 1), square & (np.minimum(abs(x), abs(y)) < 0.3)
    pixels = np.stack(masks)[shape, np.arange(count)] + random.normal(0, 0.25, (count, SIDE, SIDE))
    return pixels[:, None].astype(np.float32), shape


def train(path):
    """Adam, on fresh pictures at each step."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    net, random = network(torch.nn), np.random.default_rng(0)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    for step in range(STEPS):
        pixels, shapes = map(torch.from_numpy, pictures(32, random))
        loss = torch.nn.functional.cross_entropy(net(pixels), shapes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == STEPS - 1:
            print(f"step {step:3}  loss {loss.item():.4f}")
    save_file(net.state_dict(), path)


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else WEIGHTS)

"""ViT-base from uint8 pixels on the host to class probabilities on the host, against tuned PyTorch."""

import json
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import warpnet as wn
from benchmarks.checkpoints.encoders import random_checkpoint
from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.peers import tuned_encoder
from benchmarks.peers.encoder_comparison import Comparison

_SIDE = 224
_LABELS = [f"LABEL_{index}" for index in range(1000)]
_PREPROCESSOR = {
    "image_processor_type": "ViTImageProcessor",
    "do_resize": True,
    "size": {"height": _SIDE, "width": _SIDE},
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def cases(setup: Setup) -> list[Case]:
    """Each batch, in a process of its own."""
    return [
        Case(
            f"ViT-base at batch {batch}",
            f"{batch} x {_SIDE} x {_SIDE}",
            partial(_measure, setup, batch),
            partial(_prepare, setup, batch),
            process=str(batch),
            limit_s=60,
        )
        for batch in shapes.VIT_BATCHES
    ]


@cache
def _prepare(setup: Setup, batch: int) -> tuple[Comparison, Any]:
    reference, folder = random_checkpoint("ViTForImageClassification", setup.scratch, id2label=dict(enumerate(_LABELS)))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR))
    model = wn.load(folder, device="cuda", dtype="float16")
    pixels = np.random.default_rng(0).integers(256, size=(batch, _SIDE, _SIDE, 3), dtype=np.uint8)
    scaled = torch.from_numpy(pixels).to("cuda").permute(0, 3, 1, 2) / 127.5 - 1
    expected = reference(pixel_values=scaled).logits.softmax(-1).cpu().numpy()
    return Comparison(tuned_encoder.vit(folder, reference.config), pixels, expected), model


def _measure(setup: Setup, batch: int) -> Figures:
    comparison, model = _prepare(setup, batch)
    for _ in range(3):  # the first call builds the graph, and later ones replay it
        answers = model.classify(comparison.inputs, top_k=len(_LABELS))
        comparison.check(WARPNET, np.array([[answer[label] for label in _LABELS] for answer in answers], np.float32))
    times = comparison.race(partial(model.classify, top_k=5), {})
    return compare("ms", times, f"{1000 * batch / times[WARPNET]:,.0f} images/s")

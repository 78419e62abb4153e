"""The ops that every model is written in. `backends.numpy` defines what each one computes."""

from warpnet.core.ops.attention import Attention, Rotary
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.elementwise import Map, Patches
from warpnet.core.ops.linear import Linear, Matmul
from warpnet.core.ops.quantize import Quantize
from warpnet.core.ops.rows import Embed, Gather, Normalize, Pool, Softmax
from warpnet.core.ops.sample import Feed, LogProbs, Sample
from warpnet.core.ops.speculate import Accept, NgramDraft, Rewind

__all__ = [
    "Accept",
    "Attention",
    "Embed",
    "Feed",
    "Gather",
    "Linear",
    "LogProbs",
    "Map",
    "Matmul",
    "NgramDraft",
    "Normalize",
    "Op",
    "Patches",
    "Pool",
    "Quantize",
    "Rewind",
    "Rotary",
    "Sample",
    "Softmax",
    "Spec",
]

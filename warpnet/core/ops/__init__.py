"""The ops that every model is written in. `backends.numpy` defines what each one computes."""

from warpnet.core.ops.attention import Attention, Rotary
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.elementwise import Map, Patches
from warpnet.core.ops.linear import Linear, Matmul
from warpnet.core.ops.quantize import Quantize
from warpnet.core.ops.rows import Embed, Normalize, Pool, Softmax
from warpnet.core.ops.sample import Recall, Sample

__all__ = [
    "Attention",
    "Embed",
    "Linear",
    "Map",
    "Matmul",
    "Normalize",
    "Op",
    "Patches",
    "Pool",
    "Quantize",
    "Recall",
    "Rotary",
    "Sample",
    "Softmax",
    "Spec",
]

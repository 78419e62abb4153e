"""The ops that every model is written in. `backends.numpy` defines what each one computes."""

from importlib import import_module
from typing import TYPE_CHECKING

from warpnet.core.ops.attention import Attention, Rotary
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.linear import Linear, Matmul
from warpnet.core.ops.rows import Embed, Gather, Normalize, Pool, Softmax

# The ops that a plain text encoder does without are imported on first use, so that it does not wait for them.
if TYPE_CHECKING:
    from warpnet.core.ops.arrange import Concat, Select
    from warpnet.core.ops.convolve import Convolve, Pixels, PoolWindows
    from warpnet.core.ops.elementwise import Map, Patches, Rope
    from warpnet.core.ops.quantize import Quantize
    from warpnet.core.ops.reduce import Cumsum, Reduce
    from warpnet.core.ops.sample import Feed, LogProbs, Sample
    from warpnet.core.ops.speculate import Accept, NgramDraft, Rewind
else:
    _MODULES = {
        "arrange": ("Concat", "Select"),
        "convolve": ("Convolve", "Pixels", "PoolWindows"),
        "elementwise": ("Map", "Patches", "Rope"),
        "quantize": ("Quantize",),
        "reduce": ("Cumsum", "Reduce"),
        "sample": ("Feed", "LogProbs", "Sample"),
        "speculate": ("Accept", "NgramDraft", "Rewind"),
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Accept",
    "Attention",
    "Concat",
    "Convolve",
    "Cumsum",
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
    "Pixels",
    "Pool",
    "PoolWindows",
    "Quantize",
    "Reduce",
    "Rewind",
    "Rope",
    "Rotary",
    "Sample",
    "Select",
    "Softmax",
    "Spec",
]

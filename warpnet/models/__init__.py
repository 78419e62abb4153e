"""Networks: each family's forward pass, written with shared layers, and how a checkpoint's tensors become one."""

from importlib import import_module
from typing import TYPE_CHECKING

# These are imported on first use: a text encoder needs only some, and none before its tokenizer is being built.
if TYPE_CHECKING:
    from warpnet.models.decoder import DecoderNetwork
    from warpnet.models.images import ImageNetwork
    from warpnet.models.networks import Network, TextNetwork
else:
    _MODULES = {"DecoderNetwork": "decoder", "ImageNetwork": "images", "Network": "networks", "TextNetwork": "networks"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["DecoderNetwork", "ImageNetwork", "Network", "TextNetwork"]

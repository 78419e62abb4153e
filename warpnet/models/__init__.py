"""Networks: each family's forward pass, written with shared layers, and how a checkpoint's tensors become one."""

from importlib import import_module
from typing import TYPE_CHECKING

from warpnet.models.networks import Network, TextNetwork

# These are imported on first use, so that a text encoder does not wait for them.
if TYPE_CHECKING:
    from warpnet.models.decoder import DecoderNetwork
    from warpnet.models.images import ImageNetwork
else:
    _MODULES = {"DecoderNetwork": "decoder", "ImageNetwork": "images"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["DecoderNetwork", "ImageNetwork", "Network", "TextNetwork"]

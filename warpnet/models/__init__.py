"""Networks: each family's forward pass, written with shared layers, and how a checkpoint's tensors become one."""

from warpnet.models.decoder import DecoderNetwork
from warpnet.models.images import ImageNetwork
from warpnet.models.networks import Network, TextNetwork

__all__ = ["DecoderNetwork", "ImageNetwork", "Network", "TextNetwork"]

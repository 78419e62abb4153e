"""Networks: each family's forward pass, written with shared layers, and how a checkpoint's tensors become one."""

from warpnet.models.decoder import DecoderNetwork
from warpnet.models.networks import ImageNetwork, Network, TextNetwork

__all__ = ["DecoderNetwork", "ImageNetwork", "Network", "TextNetwork"]

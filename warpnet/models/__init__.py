"""Model families. They share one encoder and one decoder, so a family is its settings and the names of its weights."""

from warpnet.models.decoder import DecoderNetwork
from warpnet.models.families import check_supported, default_dtype, load_network
from warpnet.models.layers import Head
from warpnet.models.networks import ImageNetwork, TextNetwork

__all__ = ["DecoderNetwork", "Head", "ImageNetwork", "TextNetwork", "check_supported", "default_dtype", "load_network"]

"""The layers that families are written with. A layer holds weights, and calling it runs or records a few ops."""

from warpnet.models.layers.attention import SelfAttention
from warpnet.models.layers.dense import Embedding, Head, Mlp, Projection, normalize
from warpnet.models.layers.stack import Block, Forward, run_blocks

__all__ = ["Block", "Embedding", "Forward", "Head", "Mlp", "Projection", "SelfAttention", "normalize", "run_blocks"]

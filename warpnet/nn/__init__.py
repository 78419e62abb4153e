"""Layers for inference, whose parameters have PyTorch's names and shapes."""

from warpnet.nn.activations import GELU, ReLU, SiLU, Softmax, Tanh
from warpnet.nn.attention import MultiheadAttention
from warpnet.nn.layers import Embedding, LayerNorm, Linear, RMSNorm
from warpnet.nn.module import Module
from warpnet.nn.sequential import Sequential

MultiHeadAttention = MultiheadAttention

__all__ = [
    "GELU",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiHeadAttention",
    "MultiheadAttention",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Softmax",
    "Tanh",
]

"""Layers for inference, whose parameters have PyTorch's names and shapes."""

from warpnet.nn.activations import GELU, Dropout, Flatten, Identity, ReLU, Sigmoid, SiLU, Softmax, Tanh
from warpnet.nn.attention import MultiheadAttention
from warpnet.nn.convolution import AdaptiveAvgPool2d, AvgPool2d, BatchNorm2d, Conv1d, Conv2d, MaxPool2d
from warpnet.nn.layers import Embedding, LayerNorm, Linear, RMSNorm
from warpnet.nn.module import Module
from warpnet.nn.sequential import ModuleList, Sequential

MultiHeadAttention = MultiheadAttention

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "MultiHeadAttention",
    "MultiheadAttention",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]

"""Tuned PyTorch: BERT and ViT written for speed, since transformers' own models, even compiled, would be a weak peer.

Both use float16, one product for queries, keys and values, cuDNN's attention with no mask, and cuBLASLt's fused tanh
GELU. They run under `torch.compile`, in one CUDA graph that also holds the copies from and to pinned memory.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers.torch_compile import compile_for

Forward = Callable[[torch.Tensor], torch.Tensor]

_THREADED_COPY_BYTES = 100_000  # PyTorch copies with many threads, but takes longer than NumPy to start


class _Layers:
    """A checkpoint's tensors on the GPU, and the steps that use them. Rows are `[batch * length, width]`."""

    def __init__(self, folder: Path, config: Any) -> None:
        self.heads, self.eps = config.num_attention_heads, config.layer_norm_eps
        self.tensors = {name: tensor.to("cuda") for name, tensor in load_file(folder / "model.safetensors").items()}
        for name in [name for name in self.tensors if ".query." in name]:
            parts = [self.tensors.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            self.tensors[name.replace("query", "qkv")] = torch.cat(parts)

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def linear_gelu(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, self.eps)

    def attend(self, name: str, x: torch.Tensor, batch: int) -> torch.Tensor:
        qkv = self.linear(f"{name}.qkv", x).view(batch, x.shape[0] // batch, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)


def bert(folder: Path, config: Any) -> Forward:
    """From token ids `[batch, length]` to mean-pooled float32 vectors."""
    net, depth = _Layers(folder, config), config.num_hidden_layers
    words = net.tensors["embeddings.word_embeddings.weight"]
    places = net.tensors["embeddings.position_embeddings.weight"]
    places += net.tensors["embeddings.token_type_embeddings.weight"][0]

    def forward(ids: torch.Tensor) -> torch.Tensor:
        batch, length = ids.shape
        x = net.norm("embeddings.LayerNorm", functional.embedding(ids, words) + places[:length]).flatten(0, 1)
        for index in range(depth):
            layer = f"encoder.layer.{index}"
            mixed = net.linear(f"{layer}.attention.output.dense", net.attend(f"{layer}.attention.self", x, batch))
            x = net.norm(f"{layer}.attention.output.LayerNorm", x + mixed)
            wide = net.linear_gelu(f"{layer}.intermediate.dense", x)
            x = net.norm(f"{layer}.output.LayerNorm", x + net.linear(f"{layer}.output.dense", wide))
        return x.view(batch, length, -1).float().mean(1)

    return forward


def vit(folder: Path, config: Any) -> Forward:
    """From uint8 pixels `[batch, height, width, 3]` to float32 class probabilities."""
    net, depth, patch = _Layers(folder, config), config.num_hidden_layers, config.patch_size
    projection = "vit.embeddings.patch_embeddings.projection"
    net.tensors[f"{projection}.weight"] = net.tensors[f"{projection}.weight"].permute(0, 2, 3, 1).flatten(1)
    class_token, places = net.tensors["vit.embeddings.cls_token"], net.tensors["vit.embeddings.position_embeddings"]

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        batch, side = pixels.shape[0], pixels.shape[1] // patch
        patches = pixels.view(batch, side, patch, side, patch * 3).transpose(2, 3).reshape(batch, side * side, -1)
        embedded = net.linear(projection, (patches / 127.5 - 1).half())
        x = (torch.cat([class_token.expand(batch, -1, -1), embedded], 1) + places).flatten(0, 1)
        for index in range(depth):
            layer = f"vit.encoder.layer.{index}"
            mixed = net.attend(f"{layer}.attention.attention", net.norm(f"{layer}.layernorm_before", x), batch)
            x = x + net.linear(f"{layer}.attention.output.dense", mixed)
            wide = net.linear_gelu(f"{layer}.intermediate.dense", net.norm(f"{layer}.layernorm_after", x))
            x = x + net.linear(f"{layer}.output.dense", wide)
        first = x.view(batch, -1, x.shape[1])[:, 0]
        return net.linear("classifier", net.norm("vit.layernorm", first)).float().softmax(-1)

    return forward


class Tuned:
    """`forward`, compiled for host arrays like `example`."""

    def __init__(self, forward: Forward, example: np.ndarray) -> None:
        self._input = torch.from_numpy(example).to("cuda")
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            if not torch.backends.cudnn.benchmark:  # which times convolutions, and so must wait for a quiet GPU
                forward(self._input)  # cuDNN compiles its attention now
            self._compiled = compile_for(forward, self._input)

    def capture(self) -> Callable[[np.ndarray], np.ndarray]:
        """Let Inductor tune its kernels, record the graph, and give a function from host array to host array."""
        graph, recording = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        source = self._input.cpu().pin_memory()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            with torch.cuda.stream(recording):
                for _ in range(3):
                    target = self._compiled(self._input).cpu().pin_memory()
            with torch.cuda.graph(graph, stream=recording):
                self._input.copy_(source, non_blocking=True)
                target.copy_(self._compiled(self._input), non_blocking=True)
        stream, staged, result = torch.cuda.current_stream(), source.numpy(), target.numpy()

        def run(array: np.ndarray) -> np.ndarray:
            if array.nbytes < _THREADED_COPY_BYTES:
                np.copyto(staged, array)
            else:
                source.copy_(torch.from_numpy(array))
            graph.replay()
            stream.synchronize()
            return np.array(result)

        return run

"""Tensors, `wn.ops`, `wn.nn`, `wn.graph` and `wn.use_kernels`."""

from pathlib import Path

import numpy as np

import warpnet as wn
from tests.compatibility.checkpoints import values
from tests.compatibility.results import refusal


def seeded(seed, *shape):
    return wn.tensor(values(seed, *shape))


def with_seeded_weights(module):
    parameters = sorted(module.state_dict().items())
    return module.load_weights({name: values(seed, *value.shape) for seed, (name, value) in enumerate(parameters)})


class Block(wn.nn.Module):
    """A user's module, with parameters in a list and a dict."""

    def __init__(self):
        self.layers = [wn.nn.Linear(8, 8), wn.nn.LayerNorm(8)]
        self.extras = {"gain": seeded(0, 8)}

    def forward(self, x):
        return self.layers[1](self.layers[0](x)) * self.extras["gain"]


def tensors():
    x = wn.tensor(data=values(0, 4, 3), dtype="float32", device="cpu")
    yield "is a Tensor", isinstance(x, wn.Tensor)
    yield "properties", [x.shape, x.dtype, x.device, x.ndim, x.size, x.nbytes]
    yield "default dtypes", [wn.tensor(data) for data in (1.5, [1, 2], np.ones(2), np.ones(2, np.float16))]
    yield "numpy", [x.numpy(), wn.tensor([1.5], "bfloat16", "cpu").numpy()]
    yield "to", [x.to(dtype="float16"), x.to("cpu", "bfloat16"), x.to(device="cpu") is x]
    yield "auto", wn.tensor([1.0], device="auto").to("cpu")
    yield "views", [x.reshape(2, 6), x.rows(1, 3), x.rows(start=0, stop=1)]
    yield "operators", [x + x, x + seeded(1, 3), x + 1, x * x, x * 0.5, x @ seeded(2, 3, 2)]
    yield "from_dlpack", [wn.from_dlpack(source=values(0, 4, 3)), wn.from_dlpack(values(0, 4, 3).T)]
    yield "to dlpack", np.from_dlpack(x)
    wn.save_safetensors(tensors={"x": x, "half": x.to(dtype="bfloat16")}, path="tensors.safetensors")
    yield "safetensors", wn.load_safetensors(path=Path("tensors.safetensors"), device="cpu")
    yield "mixed dtypes", refusal(lambda: x + x.to(dtype="float16"))
    yield "unknown device", refusal(wn.tensor, [1.0], device="tpu")


def ops():
    x, other = seeded(0, 2, 3, 8), seeded(1, 2, 3, 8)
    weight, vector, bias = seeded(2, 8, 8), seeded(3, 8), seeded(4, 8)
    yield "linear", [wn.ops.linear(x, weight), wn.ops.linear(x, weight, bias)]
    yield "fused linear", wn.ops.linear(x=x, weight=weight, bias=bias, activation="gelu", residual=other)
    yield "gated linear", wn.ops.linear(x, weight, activation="silu", gated=True)
    yield "matmul", wn.ops.matmul(a=x, b=weight)
    for name in ("gelu", "gelu_tanh", "relu", "silu", "tanh"):
        yield name, [getattr(wn.ops, name)(x=x * 3), wn.ops.linear(x, weight, activation=name)]
    yield "softmax", [wn.ops.softmax(x=x), wn.ops.softmax(wn.tensor([-np.inf, -np.inf]))]
    yield "layer_norm", [wn.ops.layer_norm(x, None), wn.ops.layer_norm(x, vector, bias, 0.1)]
    yield "layer_norm of a sum", wn.ops.layer_norm(x=x, weight=vector, bias=bias, eps=0.1, residual=other)
    yield "rms_norm", [wn.ops.rms_norm(x, vector), wn.ops.rms_norm(x, vector, 0.1)]
    yield "rms_norm of a sum", wn.ops.rms_norm(x=x, weight=vector, eps=0.1, residual=other)
    yield "embedding", wn.ops.embedding(ids=wn.tensor([[7, 0]]), weight=weight)
    yield "id out of range", refusal(wn.ops.embedding, wn.tensor([8]), weight)
    q, k, v = seeded(5, 1, 3, 4, 8), seeded(6, 1, 5, 2, 8), seeded(7, 1, 5, 2, 8)
    yield "attention", wn.ops.attention(q, k, v)
    yield "masked attention", wn.ops.attention(q=q, k=k, v=v, causal=True, scale=0.5, window=2)


def layers():
    nn, x, memory = wn.nn, seeded(10, 1, 3, 8), seeded(11, 1, 4, 8)
    simple = {
        "Linear": nn.Linear(8, 4),
        "Linear without bias": nn.Linear(in_features=8, out_features=4, bias=False),
        "LayerNorm": nn.LayerNorm(8),
        "LayerNorm without bias": nn.LayerNorm(normalized_shape=8, eps=0.1, elementwise_affine=True, bias=False),
        "RMSNorm": nn.RMSNorm(8),
        "MultiheadAttention": nn.MultiheadAttention(8, 2),
        "MultiHeadAttention": nn.MultiHeadAttention(embed_dim=8, num_heads=2, bias=False, causal=True, window=2),
        "Sequential": nn.Sequential(nn.Linear(8, 4), nn.GELU(), wn.ops.tanh, nn.Linear(4, 2)),
        "subclass": Block(),
    }
    for name, layer in simple.items():
        shapes = {key: value.shape for key, value in layer.state_dict().items()}
        yield name, [isinstance(layer, nn.Module), sorted(shapes.items()), with_seeded_weights(layer)(x)]
    weightless = [nn.GELU(), nn.GELU(approximate="tanh"), nn.ReLU(), nn.SiLU(), nn.Tanh(), nn.Softmax(dim=-1)]
    weightless += [nn.LayerNorm(8, 0.1, False), nn.RMSNorm(normalized_shape=8, eps=0.1, elementwise_affine=False)]
    yield "layers without weights", [layer(x * 3) for layer in weightless]
    yield "Embedding", with_seeded_weights(nn.Embedding(num_embeddings=5, embedding_dim=4))(wn.tensor([4, 1]))
    yield "fused Linear", with_seeded_weights(nn.Linear(8, 8))(x, activation="relu", residual=x)
    yield "norms of a sum", [simple[name](x, residual=x * x) for name in ("LayerNorm", "RMSNorm")]
    attention = simple["MultiheadAttention"]
    yield "attention's calls", [attention(x, memory), attention(x, memory, memory * 2)]
    yield "attention's options", attention(x, causal=True, residual=x)

    linear = nn.Linear(8, 4)
    wn.save_safetensors({f"head.{key}": value for key, value in simple["Linear"].state_dict().items()}, "head.st")
    yield "load a file", linear.load_weights(source="head.st", prefix="head.", strict=True)(x)
    yield "load a part", linear.load_weights({"bias": np.zeros(4), "other": np.zeros(1)}, strict=False)(x)
    yield "load a misfit", refusal(linear.load_weights, {"other": np.zeros(1)})
    yield "to", [linear.to(device="cpu", dtype="float16") is linear, linear.state_dict()]
    tied = Block()
    tied.extras["gain"] = tied.layers[0].state_dict()["bias"]
    tied.to("cpu", "bfloat16")
    yield "tied", tied.state_dict()["extras.gain"] is tied.state_dict()["layers.0.bias"]


def graphs():
    x, block = seeded(0, 2, 8), with_seeded_weights(Block())
    fast = wn.graph(function=block, max_recordings=2)
    yield "a module", [fast(x), fast(x * 2), fast(seeded(1, 3, 8))]
    block.extras["gain"] = seeded(2, 8)
    yield "after a change of weights", fast(x)
    recordings = []

    @wn.graph
    def nested(inputs, scale=1.0):
        recordings.append(inputs["x"].shape)
        return {"y": fast(inputs["x"]) * scale, "others": (None, "text")}

    yield "a function", [nested({"x": x}, scale=2.0), nested({"x": x + 1}, scale=2.0), recordings]
    with wn.use_kernels():
        yield "default kernels", fast(x)
    with wn.use_kernels(kernels="portable", dependent_launch=False):
        yield "portable kernels", fast(x)
    yield "unknown kernels", refusal(lambda: wn.use_kernels("fastest").__enter__())

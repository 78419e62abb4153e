"""Each layer computes its formula and, where PyTorch is installed, what PyTorch's layer does with the same weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import warpnet as wn
from tests.ops import formulas
from warpnet import nn
from warpnet.backends import get_backend
from warpnet.core.program import record

X = np.random.default_rng(0).normal(size=(2, 7, 24)).astype(np.float32)
MEMORY = np.random.default_rng(1).normal(size=(2, 2, 11, 24)).astype(np.float32)


def seeded(module, device):
    """Give `module` random weights on `device`, and return them."""
    random = np.random.default_rng(2)
    weights = {name: random.normal(0, 0.3, old.shape).astype(np.float32) for name, old in module.state_dict().items()}
    module.load_weights(weights).to(device)
    return {name: values.astype(np.float64) for name, values in weights.items()}


def assert_close(tensor, values):
    assert_allclose(tensor.numpy(), values, rtol=2e-5, atol=2e-5)  # a few float32 ops on values near 1


def activation(name):
    return lambda _: formulas.ACTIVATIONS[name](X.astype(np.float64))


# Each maker takes warpnet.nn or torch.nn.
LAYERS = {
    "linear": (lambda nn: nn.Linear(24, 5), lambda w: X @ w["weight"].T + w["bias"]),
    "linear without bias": (lambda nn: nn.Linear(24, 5, False), lambda w: X @ w["weight"].T),
    "layer norm": (lambda nn: nn.LayerNorm(24, 0.1), lambda w: formulas.norm(X, "layer", 0.1, **w).values),
    "bare layer norm": (lambda nn: nn.LayerNorm([24], 0.1, False), lambda _: formulas.norm(X, "layer", 0.1).values),
    "rms norm": (lambda nn: nn.RMSNorm(24, 0.1), lambda w: formulas.norm(X, "rms", 0.1, **w).values),
    "gelu": (lambda nn: nn.GELU(), activation("gelu")),
    "tanh gelu": (lambda nn: nn.GELU("tanh"), activation("gelu_tanh")),
    "relu": (lambda nn: nn.ReLU(), activation("relu")),
    "silu": (lambda nn: nn.SiLU(), activation("silu")),
    "tanh": (lambda nn: nn.Tanh(), activation("tanh")),
    "softmax": (lambda nn: nn.Softmax(2), lambda _: formulas.softmax(X).values),
    "sequential": (
        lambda nn: nn.Sequential(nn.Linear(24, 9), nn.Tanh(), nn.ReLU(), nn.Sequential(nn.Linear(9, 3, False))),
        lambda w: np.tanh(X @ w["0.weight"].T + w["0.bias"]).clip(0) @ w["3.0.weight"].T,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_computes_its_formula(device, name):
    make, formula = LAYERS[name]
    layer = make(nn)
    weights = seeded(layer, device)
    assert_close(layer(wn.tensor(X, device=device)), formula(weights))


def test_embedding(device):
    layer, ids = nn.Embedding(10, 6), [[9, 0], [3, 3]]
    weight = seeded(layer, device)["weight"]
    assert_close(layer(wn.tensor(ids, device=device)), weight[ids])


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 2}], ids=str)
@pytest.mark.parametrize("inputs", [(X,), (X[0],), (X, MEMORY[0]), (X, *MEMORY)], ids=["self", "flat", "kv", "k, v"])
def test_attention(device, inputs, options):
    layer = nn.MultiHeadAttention(24, 3, **options)
    w = seeded(layer, device)
    parts = zip(
        [*inputs, inputs[-1], inputs[-1]],
        np.split(w["in_proj_weight"], 3),
        np.split(w["in_proj_bias"], 3),
        strict=False,
    )
    qkv = [(x @ weight.T + bias).reshape(*x.shape[:-1], 3, 8) for x, weight, bias in parts]
    mixed = formulas.attention(*qkv, "float32", **options).values.reshape(inputs[0].shape)
    tensors = [wn.tensor(x, device=device) for x in inputs]
    assert_close(layer(*tensors, residual=tensors[0]), mixed @ w["out_proj.weight"].T + w["out_proj.bias"] + inputs[0])


def test_sequential_fuses_only_what_it_knows():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) + 1

    net = nn.Sequential(nn.Linear(4, 4), nn.GELU(), Doubled(4, 4), nn.ReLU(), nn.Linear(4, 4), Shifted(), wn.ops.tanh)
    steps = record(lambda x: [net(x)], get_backend("cpu"), [((2, 4), "float32")]).nodes
    assert [op.activation for op, _ in steps] == ["gelu", None, None, "relu", None, "relu", None, "tanh"]
    assert len(net) == 7 and list(net[1:3]) == [net[1], net[2]]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("in_features must be a positive integer", lambda: nn.Linear(0, 3)),
        ("embedding_dim must be a positive integer", lambda: nn.Embedding(3, 2.5)),
        ("only the last axis", lambda: nn.LayerNorm((7, 24))),
        ("must be 5", lambda: nn.RMSNorm(5, elementwise_affine=False)(wn.tensor(X))),
        ("approximate", lambda: nn.GELU("fast")),
        ("has no axis 5", lambda: nn.Softmax(5)(wn.tensor(X))),
        ("must divide into 5 heads", lambda: nn.MultiheadAttention(24, 5)),
        ("batch_first", lambda: nn.MultiheadAttention(24, 3, batch_first=False)),
        (r"query must be \[batch, seq, 12\]", lambda: nn.MultiheadAttention(12, 3)(wn.tensor(X))),
        ("layer 1 must be a module", lambda: nn.Sequential(nn.ReLU(), nn.ReLU)),
        ("defines forward", lambda: nn.Module()(wn.tensor(X))),
    ],
)
def test_refusals(message, call):
    with pytest.raises(wn.WarpNetError, match=message):
        call()


def copy_to_torch(ours, theirs, device):
    torch = pytest.importorskip("torch")
    theirs.load_state_dict({name: torch.tensor(values) for name, values in seeded(ours, device).items()})
    return theirs.eval().requires_grad_(False)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_equals_pytorchs(device, name):
    torch = pytest.importorskip("torch")
    ours, theirs = (LAYERS[name][0](library) for library in (nn, torch.nn))
    expected = copy_to_torch(ours, theirs, device)(torch.tensor(X))
    assert_close(ours(wn.tensor(X, device=device)), expected)


@pytest.mark.parametrize("bias", [True, False])
def test_attention_equals_pytorchs(device, bias):
    torch = pytest.importorskip("torch")
    ours, theirs = (library.MultiheadAttention(24, 3, bias=bias, batch_first=True) for library in (nn, torch.nn))
    copy_to_torch(ours, theirs, device)
    assert_close(
        ours(*(wn.tensor(x, device=device) for x in (X, *MEMORY))), theirs(*map(torch.tensor, (X, *MEMORY)))[0]
    )
    future = torch.ones(7, 7, dtype=torch.bool).triu(1)
    assert_close(ours(wn.tensor(X, device=device), causal=True), theirs(*[torch.tensor(X)] * 3, attn_mask=future)[0])


def test_the_example_block_equals_pytorchs_encoder_layer(device):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.TransformerEncoderLayer(24, 3, 40, activation="gelu", norm_first=True, batch_first=True).eval()
    ours = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transformer_block.py"))["Block"](24, 3, 40)
    ours.load_weights(theirs.state_dict()).to(device)
    assert_close(wn.graph(ours)(wn.tensor(X, device=device)), theirs(torch.tensor(X)).detach())

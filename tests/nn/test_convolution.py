"""Networks of convolutions load PyTorch's state_dicts and give its stored answers, fused or layer by layer."""

import numpy as np
import pytest

import warpnet as wn
from tests.models.test_vision import ERRORS, assert_near
from tests.models.vision import NETWORKS, answers
from warpnet import nn, ops


def loaded(name):
    return NETWORKS[name][0](nn).load_weights(answers(name), prefix="state.")


def check_network(name, device, dtype):
    network, x = loaded(name).to(device, dtype), wn.tensor(answers(name)["x"], dtype, device)

    def layer_by_layer(x):
        for layer in network:
            x = layer(x)
        return x

    for function in network, wn.graph(network), layer_by_layer:
        assert_near(function(x).numpy().astype(np.float32), answers(name)["y"], dtype)


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches_pytorch(device, name, dtype):
    check_network(name, device, dtype)


def test_the_parameters_have_pytorchs_names_and_the_count_of_batches_may_be_missing():
    state = {key.removeprefix("state."): value for key, value in answers("images").items() if "." in key}
    assert loaded("images").state_dict().keys() == state.keys()
    network = NETWORKS["images"][0](nn).load_weights({k: v for k, v in state.items() if "tracked" not in k})
    assert_near(network(wn.tensor(answers("images")["x"])).numpy(), answers("images")["y"])


def test_the_functions_give_what_the_layers_do():
    x, signals = wn.tensor(answers("images")["x"]), wn.tensor(answers("signals")["x"])
    two, one = nn.Conv2d(3, 6, 3, (2, 1), 1, 2, 3), nn.Conv1d(5, 4, 2, padding="same")
    pairs = [
        (ops.conv2d(x, two.weight, two.bias, stride=(2, 1), padding=1, dilation=2, groups=3), two(x)),
        (ops.conv1d(signals[0], one.weight, one.bias, padding="same", activation="relu"), ops.relu(one(signals))[0]),
        (ops.max_pool2d(x, 3, 2, 1, ceil_mode=True), nn.MaxPool2d(3, 2, 1, ceil_mode=True)(x)),
        (ops.avg_pool2d(x, (29, 17)), nn.AdaptiveAvgPool2d((1, 2))(x)),
        (x.mean((2, 3), keepdims=True), nn.AdaptiveAvgPool2d(1)(x)),
    ]
    for found, wanted in pairs:
        assert_near(found.numpy(), wanted.numpy())
    assert two(x[:0]).shape == (0, 6, 14, 32)


def test_a_batch_norm_and_an_activation_join_their_convolution():
    with wn.profile() as report:
        wn.graph(loaded("images")[:5])(wn.tensor(answers("images")["x"]))
    graph = next(each for each in report.passes if each.kind == "graph")
    assert [op.name for op in graph.ops] == ["select", "conv 5x5 + relu", "max pool 3x3", "conv 2x3", "select"]


def test_a_module_list_names_its_layers_by_position():
    layers = nn.ModuleList([nn.Linear(2, 3)]).append(nn.ReLU()).extend(nn.Linear(3, 3, False) for _ in range(2))
    assert list(layers.state_dict()) == ["0.weight", "0.bias", "2.weight", "3.weight"]
    assert len(layers) == 4 and isinstance(layers[1:], nn.ModuleList) and layers[-1] is list(layers)[3]


X = np.zeros((2, 3, 5, 5))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("takes 4 input channels, but x has 3", lambda x: nn.Conv2d(4, 2, 1)(x)),
        ("kernel spans 7 x 7, but the input is 5 x 5", lambda x: nn.Conv2d(3, 2, 4, dilation=2)(x)),
        (r"must be \[batch, channels, length\]", lambda x: nn.Conv1d(3, 2, 1)(x)),
        (r"weight must be \[out, in / groups, height, width\]", lambda x: ops.conv2d(x, x[0])),
        ("weight has dtype float16", lambda x: ops.conv2d(x, x.to(dtype="float16"))),
        (r"bias must have shape \(2,\)", lambda x: ops.conv2d(x, x, x[0, 0, 0])),
        ("stride must be an integer of at least 1", lambda x: ops.conv2d(x, x, stride=0)),
        ("at most 16,777,216", lambda x: ops.conv2d(x, x, padding=2**40)),
        ("with a stride of 1 'same'", lambda x: nn.Conv2d(3, 2, 3, 2, "same")),
        ("groups 2 must divide", lambda x: nn.Conv2d(3, 2, 3, groups=2)),
        ("at most half of kernel_size", lambda x: ops.max_pool2d(x, 2, padding=2)),
        (r"must be \[batch, 4, height, width\]", lambda x: nn.Sequential(nn.Conv2d(3, 1, 1), nn.BatchNorm2d(4))(x)),
        ("output_size must be a positive", lambda x: nn.AdaptiveAvgPool2d(0)),
        ("define", lambda x: nn.ModuleList()(x)),
    ],
)
def test_refusals(message, call):
    with pytest.raises(wn.WarpNetError, match=message):
        call(wn.tensor(X))

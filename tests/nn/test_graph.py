"""A graph gives what the function would, whatever has happened since it was recorded."""

import gc
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.ops.inputs import Inputs
from warpnet import nn
from warpnet.core.dtypes import FLOATS


class Net(nn.Module):
    def __init__(self):
        self.norm, self.attention = nn.LayerNorm(32), nn.MultiheadAttention(32, 2, causal=True)
        self.mlp = nn.Sequential(nn.Linear(32, 40), nn.GELU(), nn.Linear(40, 32))
        self.shifts = [wn.tensor(np.ones(32))]
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.attention(self.norm(x), residual=x)
        return wn.ops.softmax(self.mlp(x) * x + self.shifts[0])


def sample(device, *shape, dtype="float32", seed=0, layout="plain"):
    make = Inputs(device, dtype, seed, layout)
    return make.tensor(make.normal(*shape))


def assert_equal(a, b):
    assert a.device == b.device
    assert_array_equal(a.numpy(), b.numpy(), strict=True)


@given(dtype=st.sampled_from(FLOATS), batch=st.integers(0, 3), length=st.integers(0, 70))
def test_graph_equals_eager_and_results_stay_valid(device, dtype, batch, length):
    net = Net().to(device, dtype)
    fast, inputs = wn.graph(net), [sample(device, batch, length, 32, dtype=dtype, seed=seed) for seed in range(3)]
    results = [fast(x) for x in inputs]
    assert net.calls == 1
    for x, result in zip(inputs, results, strict=True):
        assert_equal(result, net(x))


def test_one_recording_for_each_shape_dtype_and_plain_argument(device):
    calls = []

    @wn.graph
    def scaled(x, *, by=1):
        calls.append(by)
        return x * by

    for _ in range(2):
        for x in (sample(device, 2), sample(device, 3), sample(device, 3, dtype="float16")):
            assert_equal(scaled(x, by=2), x * 2)
        for by in (3, 0.0, -0.0):
            assert scaled(x=x, by=by).numpy().tobytes() == (x * by).numpy().tobytes()
    assert len(calls) == 6 and scaled.__name__ == "scaled"


def test_the_least_recently_used_recording_goes(device):
    net = Net().to(device)
    fast, counts = wn.graph(net, max_recordings=2), []
    for length in (1, 2, 1, 3, 1, 2):
        fast(sample(device, length, 32))
        counts.append(net.calls)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_nested_arguments_and_results(device):
    pair, constant = namedtuple("pair", "first second"), sample(device, 2, seed=9)

    def function(items, named):
        total = items[0] + items[1] * named["x"]
        return {"pair": pair(total, total.rows(1, 3)), "rest": [items[0], constant, None, "text"]}

    fast = wn.graph(function)
    for seed in range(2):
        a, b = sample(device, 4, 3, seed=seed, layout="offset"), sample(device, 3, seed=seed + 5)
        got, want = fast([a, a], {"x": b}), function([a, a], {"x": b})
        for x, y in zip([*got["pair"], *got["rest"][:2]], [*want["pair"], *want["rest"][:2]], strict=True):
            assert_equal(x, y)
        assert type(got["pair"]) is pair and got["rest"][2:] == [None, "text"]


def test_functions_that_launch_nothing(device):
    x = sample(device, 2, 3)
    assert_equal(wn.graph(lambda x: x.reshape(6))(x), x.reshape(6))
    assert_equal(wn.graph(lambda: x + 1)(), x + 1)
    assert wn.graph(lambda x: x.shape)(x) == (2, 3)


def doubled(module):
    return {name: tensor * 2 + 0.5 for name, tensor in module.state_dict().items()}


CHANGES = {
    "load": lambda net, device: net.load_weights(doubled(net)),
    "load a part": lambda net, device: net.mlp[2].load_weights(doubled(net.mlp[2])),
    "to": lambda net, device: net.to(dtype="bfloat16").to(dtype="float32"),
    "assign": lambda net, device: setattr(net.norm, "bias", sample(device, 32)),
    "remove": lambda net, device: setattr(net.mlp[0], "bias", None),
    "list item": lambda net, device: net.shifts.__setitem__(0, sample(device, 32)),
    "layer": lambda net, device: net.mlp.__setitem__(1, nn.ReLU()),
    "setting": lambda net, device: setattr(net.attention, "causal", False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("route", ["module", "closure", "nested"])
def test_a_changed_module_is_recorded_again(device, route, change):
    net, x = Net().to(device), sample(device, 5, 32)
    inner = wn.graph(net)
    fast = {"module": inner, "closure": wn.graph(lambda x: net(x)), "nested": wn.graph(lambda x: inner(x))}[route]
    inner(x)
    before = fast(x).numpy()
    CHANGES[change](net, device)
    assert_equal(fast(x), net(x))
    assert (fast(x).numpy() != before).any()


def test_weights_read_without_calling_their_module(device):
    layer, x = nn.Linear(4, 4).to(device), sample(device, 4)
    graphs = [wn.graph(lambda x: x + layer.bias * 2), wn.graph(lambda x: x + layer.state_dict()["bias"] * 2)]
    for _ in range(2):
        for fast in graphs:
            assert_equal(fast(x), x + layer.bias * 2)
        layer.load_weights(doubled(layer))


def test_a_closure_variable_that_is_rebound(device):
    x = shift = sample(device, 4)
    fast = wn.graph(lambda x: x + shift)
    fast(x)
    shift = x * 3
    assert_equal(fast(x), x + shift)


def test_other_modules_cause_no_recording_and_old_weights_are_freed():
    net, x = Net(), sample("cpu", 5, 32)
    fast = wn.graph(net)
    fast(x), fast(x.rows(0, 2)), Net().to(dtype="float16"), net.to("cpu"), fast(x)
    assert net.calls == 2
    old = weakref.ref(net.norm.weight)
    net.load_weights(doubled(net))
    fast(x)
    gc.collect()
    assert old() is None


def test_as_a_method_decorator(device):
    class Fast(nn.Linear):
        @wn.graph
        def forward(self, x):
            return super().forward(x)

    x = sample(device, 4)
    for layer in (Fast(4, 2).to(device), Fast(4, 2).to(device)):
        assert_equal(layer(x), wn.ops.linear(x, layer.weight, layer.bias))


def test_ids_are_checked_at_every_replay(device):
    table = nn.Embedding(10, 8).to(device)
    fast = wn.graph(lambda ids: table(ids.rows(1, 3)))
    good = wn.tensor([-5, 99, 9, 0], device=device).rows(1, 4)
    for bad in (10, -1):
        assert_equal(fast(good), table(good.rows(1, 3)))
        with pytest.raises(wn.InputError, match=f"id {bad} at position 1"):
            fast(wn.tensor([0, 0, bad], device=device))
    with pytest.raises(wn.InputError, match="computed inside"):
        wn.graph(lambda ids: table(ids + 1))(good)


def test_refusals_leave_the_graph_usable(device):
    x, leaked = sample(device, 3), []
    fast = wn.graph(lambda x, action: action(x))
    for message, action in [
        ("has no values", lambda x: x.numpy()),
        ("do not broadcast", lambda x: x + x.rows(0, 2)),
        ("of type object", lambda x: object()),
        ("of type ndarray", np.zeros(2)),
    ]:
        with pytest.raises(wn.InputError, match=message):
            fast(x, action)
    assert_equal(fast(x, wn.ops.relu), wn.ops.relu(x))
    fast(x, lambda x: leaked.append(x))
    with pytest.raises(wn.InputError, match="outside that call"):
        leaked[0] + x


def test_many_threads_share_one_graph(device):
    net = Net().to(device)
    fast, inputs = wn.graph(net), [sample(device, 2, 20 + seed % 3, 32, seed=seed) for seed in range(48)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(fast, inputs))
    assert net.calls == 3
    for x, result in zip(inputs, results, strict=True):
        assert_equal(result, net(x))

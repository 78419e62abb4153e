"""A module finds, loads and moves its parameters, all or none."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from warpnet import nn


class Tree(nn.Module):
    def __init__(self):
        self.scale = wn.tensor([2.0])
        self.blocks = [nn.Linear(2, 3), nn.ReLU(), nn.RMSNorm(3)]
        self.heads = {"main": (wn.tensor([1.0]), wn.tensor([7]))}
        self.tied = self.scale
        self.blocks[0].parent = self


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))


def ones_for(module):
    return {name: np.ones(tensor.shape, tensor.dtype) for name, tensor in module.state_dict().items()}


def test_parameters_are_named_by_path():
    names = ["scale", "blocks.0.weight", "blocks.0.bias", "blocks.2.weight", "heads.main.0", "heads.main.1", "tied"]
    assert list(Tree().state_dict()) == names
    assert list(mlp().state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_to_reaches_every_parameter_and_keeps_ties_and_integers(device):
    tree = Tree()
    assert tree.to(device=device, dtype="bfloat16") is tree
    assert [tensor.dtype for tensor in tree.state_dict().values()] == [*["bfloat16"] * 5, "int32", "bfloat16"]
    assert all(tensor.device.startswith(device) for tensor in tree.state_dict().values())
    assert tree.tied is tree.scale and isinstance(tree.heads["main"], tuple)


def test_weights_survive_a_file_and_take_the_modules_dtype(device, tmp_path):
    saved = mlp()
    wn.save_safetensors(saved.state_dict(), tmp_path / "mlp.safetensors")
    loaded = mlp().to(device, "float16").load_weights(tmp_path / "mlp.safetensors")
    x = wn.tensor(np.ones((3, 4)), "float16", device)
    assert_array_equal(loaded(x).numpy(), saved.to(device, "float16")(x).numpy(), strict=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_equal_and_separate(duplicate):
    net, x = mlp(), wn.tensor(np.ones(4))
    before, other = net(x).numpy(), duplicate(net)
    net.load_weights(ones_for(net))
    assert_array_equal(other(x).numpy(), before)
    assert list(other.state_dict()) == list(net.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, "missing 2.bias; unexpected nothing"),
        ({"4.bias": np.ones(2)}, "unexpected 4.bias"),
        ({"2.weight": np.ones((8, 2))}, r"2.weight .* has shape \(8, 2\), but the layer needs \(2, 8\)"),
        ({"2.bias": np.ones(2, np.int8)}, "2.bias .* holds int32"),
        ({"2.bias": ["a", "b"]}, "2.bias .* cannot be read"),
        ({"2.bias": np.full(2, 1e5)}, "2.bias .* beyond float16"),
    ],
)
def test_a_failed_load_changes_nothing(change, message):
    net = mlp().to(dtype="float16")
    before = net.state_dict()
    with pytest.raises(wn.WarpNetError, match=message):
        net.load_weights({name: value for name, value in (ones_for(net) | change).items() if value is not None})
    assert net.state_dict() == before


def test_a_failed_move_changes_nothing():
    net = mlp()
    net[2].bias = wn.tensor([1e5, 0])
    before = net.state_dict()
    for arguments in ({"dtype": "float16"}, {"dtype": "int32"}, {"device": "cuda:999"}):
        with pytest.raises(wn.WarpNetError):
            net.to(**arguments)
    assert net.state_dict() == before


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(wn.MissingFileError, match="absent"):
        mlp().load_weights(tmp_path / "absent.safetensors")


def test_loading_a_part():
    net = mlp()
    kept = net[0].weight
    net.load_weights({"2.bias": [3.0, 4.0], "other": [0.0]}, strict=False)
    assert net[2].bias.numpy().tolist() == [3, 4] and net[0].weight is kept
    net[0].load_weights(ones_for(net), prefix="0.")
    assert_array_equal(net[0].weight.numpy(), 1)
    with pytest.raises(wn.CheckpointError, match=r"unexpected model\.0\.bias"):
        net.load_weights({"model.0.bias": np.ones(8)}, strict=False)


def test_tied_parameters_need_one_name_and_one_value():
    tree = Tree()
    weights = ones_for(tree)
    with pytest.raises(wn.CheckpointError, match="scale, tied differ"):
        tree.load_weights(weights | {"tied": [5.0]})
    del weights["scale"]
    assert tree.load_weights(weights).scale is tree.tied and tree.scale.numpy() == 1


class TorchLike:
    """As PyTorch's bfloat16 tensors, it offers DLPack and no NumPy array."""

    dtype = "torch.bfloat16"

    def __init__(self, values):
        self.shared = wn.tensor(values, "bfloat16")

    def detach(self):
        return self

    cpu = detach

    def __array__(self, *_, **__):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def __dlpack__(self, **options):
        return self.shared.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.shared.__dlpack_device__()


def test_a_state_dict_loads_under_pytorchs_name_too():
    source = nn.Linear(2, 1)
    assert nn.Linear(2, 1).load_state_dict(source.state_dict()).weight.tolist() == source.weight.tolist()
    assert nn.Linear(2, 1).load_state_dict({"bias": [3.0]}, strict=False).bias.tolist() == [3]


def test_a_bfloat16_tensor_of_pytorchs_can_be_copied():
    copy = wn.tensor(TorchLike([1.5, -2.0]))
    assert (copy.dtype, copy.numpy().tolist()) == ("bfloat16", [1.5, -2.0])


def test_bfloat16_weights_load_through_dlpack():
    layer = nn.Linear(2, 1).load_weights({"weight": TorchLike([[1.5, -2.0]]), "bias": TorchLike([3.0])})
    assert_array_equal(layer(wn.tensor([[1.0, 1.0]])).numpy(), np.float32([[2.5]]), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_pytorchs_parameters_load_as_copies(dtype):
    torch = pytest.importorskip("torch")
    source = torch.nn.Linear(4, 8).to(getattr(torch, dtype))
    expected = source.weight.detach().float().numpy().copy()
    layers = [nn.Linear(4, 8).load_weights(it) for it in (source.state_dict(), dict(source.named_parameters()))]
    layers.append(nn.Linear(4, 8).to(dtype="bfloat16").load_weights(source.bfloat16().state_dict()))
    source.weight.data.zero_()
    for layer in layers[:2]:
        assert_array_equal(layer.weight.numpy(), expected)
    assert layers[2].weight.numpy().any()

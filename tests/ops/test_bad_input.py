"""A bad argument is refused by name, and the next call works."""

import numpy as np
import pytest

import warpnet as wn
from tests.ops import cases
from warpnet.core import ops
from warpnet.core.operands import Heads, Rotation, Scores, Sequences


def attend(z, q, k, v=None, **options):
    return wn.ops.attention(z(*q), z(*k), z(*(v or k)), **options)


QKV = (1, 4, 2, 8)

# What the message must say, and a call given a maker of zeros.
REFUSALS = [
    (r"linear: x must be a Tensor, got ndarray", lambda z: wn.ops.linear(np.zeros((2, 3)), z(4, 3))),
    (r"linear: x needs at least 1", lambda z: wn.ops.linear(z(), z(4, 3))),
    (r"linear: x has dtype int32", lambda z: wn.ops.linear(z(2, 3, dtype="int32"), z(4, 3))),
    (r"weight must be \(out, 3\); got \(3, 4\)", lambda z: wn.ops.linear(z(2, 3), z(3, 4))),
    (r"weight must be \(out, 3\); got \(3,\)", lambda z: wn.ops.linear(z(2, 3), z(3))),
    (r"weight has dtype float16", lambda z: wn.ops.linear(z(2, 3), z(4, 3, dtype="float16"))),
    (r"bias must have shape \(4,\)", lambda z: wn.ops.linear(z(2, 3), z(4, 3), z(3))),
    (r"residual must have shape \(2, 4\)", lambda z: wn.ops.linear(z(2, 3), z(4, 3), residual=z(4))),
    (r"unknown activation 'swish'", lambda z: wn.ops.linear(z(2, 3), z(4, 3), activation="swish")),
    (r"even number of rows", lambda z: wn.ops.linear(z(2, 3), z(5, 3), gated=True)),
    (r"matmul: the inner sizes", lambda z: z(2, 3) @ z(2, 3)),
    (r"matmul: .* do not broadcast", lambda z: z(2, 2, 3) @ z(3, 3, 2)),
    (r"matmul: b has dtype bfloat16", lambda z: z(2, 3) @ z(3, 2, dtype="bfloat16")),
    (r"matmul: b must be a Tensor", lambda z: z(2, 3) @ np.zeros((3, 2))),
    (r"add: .* do not broadcast", lambda z: z(2, 3) + z(2)),
    (r"add: .* has dtype float16", lambda z: z(2) + z(2, dtype="float16")),
    (r"add: .* must be a Tensor, got ndarray", lambda z: np.zeros(2) + z(2)),
    (r"multiply: .* must be a Tensor, got str", lambda z: z(2) * "2"),
    (r"multiply: 0.5 is not an int32", lambda z: z(2, dtype="int32") * 0.5),
    (r"gelu: x has dtype int32", lambda z: wn.ops.gelu(z(2, dtype="int32"))),
    (r"relu: x must be a Tensor, got list", lambda z: wn.ops.relu([1.0])),
    (r"softmax: x needs at least 1", lambda z: wn.ops.softmax(z())),
    (r"softmax: x has dtype int32", lambda z: wn.ops.softmax(z(2, dtype="int32"))),
    (r"layer_norm: weight must have shape \(3,\)", lambda z: wn.ops.layer_norm(z(2, 3), z(2))),
    (r"layer_norm: bias has dtype float16", lambda z: wn.ops.layer_norm(z(2, 3), z(3), z(3, dtype="float16"))),
    (r"layer_norm: eps must be at least 0", lambda z: wn.ops.layer_norm(z(2, 3), z(3), eps=-1.0)),
    (r"layer_norm: bias must be a Tensor, got float", lambda z: wn.ops.layer_norm(z(2, 3), z(3), 1e-5)),
    (r"rms_norm: eps must be a finite", lambda z: wn.ops.rms_norm(z(2, 3), z(3), float("nan"))),
    (r"rms_norm: residual must have shape", lambda z: wn.ops.rms_norm(z(2, 3), z(3), residual=z(3))),
    (r"id -1 at position 0", lambda z: wn.ops.embedding(z(2, dtype="int32") + -1, z(5, 3))),
    (r"id 5 at position 0 .* 0 to 4", lambda z: wn.ops.embedding(z(2, dtype="int32") + 5, z(5, 3))),
    (r"embedding: ids has dtype float32", lambda z: wn.ops.embedding(z(2), z(5, 3))),
    (r"embedding: the table must have shape", lambda z: wn.ops.embedding(z(2, dtype="int32"), z(5, 3, 2))),
    (r"attention: q needs at least 3", lambda z: attend(z, (4, 8), QKV)),
    (r"one batch and dim", lambda z: attend(z, QKV, (2, 4, 2, 8))),
    (r"one batch and dim", lambda z: attend(z, QKV, (1, 4, 2, 16))),
    (r"k shaped like v", lambda z: attend(z, QKV, QKV, (1, 5, 2, 8))),
    (r"3 query heads cannot share 2", lambda z: attend(z, (1, 4, 3, 8), QKV)),
    (r"head size 513", lambda z: attend(z, (1, 4, 1, 513), (1, 4, 1, 513))),
    (r"window must be a positive integer", lambda z: attend(z, QKV, QKV, window=0)),
    (r"window must be a positive integer", lambda z: attend(z, QKV, QKV, window=2.5)),
    (r"scale must be a finite", lambda z: attend(z, QKV, QKV, scale=float("inf"))),
    (r"attention: v has dtype float16", lambda z: wn.ops.attention(z(*QKV), z(*QKV), z(*QKV, dtype="float16"))),
    (
        r"the bias must have shape \(1, 5\)",
        lambda z: ops.Attention((z(4, 24),), Heads(1, 1, 8), Sequences(1), Scores(bias=z(1, 4))).run(),
    ),
    (
        r"rotary: table must have an even width",
        lambda z: ops.Rotary(z(2, 9), Heads(1, 1, 3), Rotation(z(2, dtype="int32"), z(4, 3))).run(),
    ),
    (r"rotary: positions has dtype", lambda z: ops.Rotary(z(2, 12), Heads(1, 1, 4), Rotation(z(2), z(4, 4))).run()),
    (r"pool: modes \('median',\)", lambda z: ops.Pool(z(2, 3), Sequences(1), ("median",)).run()),
    (r"patches: scale must have shape \(3,\)", lambda z: ops.Patches(z(1, 4, 4, 3), 2, z(1), z(3), "float32").run()),
    (r"reshape: .* cannot become \(4, -1\)", lambda z: z(2, 3).reshape(4, -1)),
    (r"reshape: .* cannot become \(-1, -1\)", lambda z: z(2, 3).reshape(-1, -1)),
    (r"reshape: sizes must be integers", lambda z: z(2, 3).reshape(2.0, 3)),
    (r"rows: 1 to 3", lambda z: z(2, 3).rows(1, 3)),
    (r"dtype 'float64' is not supported", lambda z: z(2).to(dtype="float64")),
    (r"unknown device 'gpu'", lambda z: z(2).to(device="gpu")),
    (r"cannot read list", lambda z: wn.tensor([[1], [2, 3]])),
    (r"real numbers", lambda z: wn.tensor(["a"])),
    (r"real numbers", lambda z: wn.tensor([1j])),
    (r"do not fit int32", lambda z: wn.tensor([2**31])),
    (r"do not fit int32", lambda z: wn.tensor([np.nan], "int32")),
    (r"list does not support DLPack", lambda z: wn.from_dlpack([1.0])),
    (r"float64", lambda z: wn.from_dlpack(np.zeros(2))),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_refusal_names_the_fault(device, message, call):
    with pytest.raises(wn.WarpNetError, match=message) as refusal:
        call(lambda *shape, dtype="float32": wn.tensor(np.zeros(shape), dtype, device))
    assert isinstance(refusal.value, ValueError)
    cases.check_linear(device, "float32", 2, 4, 3)


@pytest.mark.gpu
def test_tensors_on_different_devices_are_refused():
    here, there = wn.tensor(np.eye(2)), wn.tensor(np.eye(2), device="cuda")
    for call in (lambda: here + there, lambda: there @ here, lambda: wn.ops.linear(there, there, residual=here)):
        with pytest.raises(wn.InputError, match="cpu and cuda:0"):
            call()


def test_a_missing_gpu_is_never_replaced_by_the_cpu():
    with pytest.raises(wn.DeviceError):
        wn.tensor([1.0], device="cuda:999")

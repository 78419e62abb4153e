"""Whole models as graphs of launches, and which norms disappear into the products around them."""

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.test_families import assert_close
from warpnet.backends import get_backend
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Norm
from warpnet.core.ops import Linear, Normalize


def kinds(launches):
    """The kernels' families, without the upload."""
    return [kernel.split(".")[0].split("_")[0] for kernel, _ in launches if kernel != "copy"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", tiny.NAMES)
def test_models_match_transformers(either_backend, name, dtype):
    stored = tiny.expected(name)
    hidden, logits = tiny.run(tiny.load(name, "cuda", dtype), stored, "cuda", replayed=True)
    assert_close(hidden[stored["rows"]], stored["hidden"], dtype)
    if "logits" in stored:
        assert_close(logits, stored["logits"], dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "start", "layer"),
    [
        ("bert", "sumnorm", "gemm attention gemm gemm gemm"),
        ("vit", "patches gemm", "gemm attention gemm gemm gemm"),
        ("modernbert", "norm", "gemm rotary attention gemm gemm gemm"),
    ],
)
def test_a_layer_has_no_norm_kernel_on_hopper(backend, name, start, layer, dtype):
    network = tiny.load(name, "cuda", dtype)
    tiny.run(network, tiny.expected(name), "cuda", replayed=True)
    assert kinds(backend.gpu.graphs[0]) == [*start.split(), *layer.split() * len(network.blocks), "norm"]


def test_portable_kernels_keep_their_norms(backend):
    with wn.use_kernels("portable"):
        tiny.run(tiny.load("bert", "cuda", "float16"), tiny.expected("bert"), "cuda", replayed=True)
    assert sum("norm" in kind for kind in kinds(backend.gpu.graphs[0])) == 5


class Parts:
    """Random layers, the same on every device."""

    def __init__(self, device, width, dtype):
        self.device, self.width, self.dtype = device, width, dtype
        self.random = np.random.default_rng(0)

    def values(self, *shape, deviation=0.3, mean=0.0):
        return wn.tensor(self.random.normal(mean, deviation, shape), self.dtype, self.device)

    def linear(self, x, bias=True, **options):
        rows = self.width * (2 if options.get("gated") else 1)
        weight = self.values(rows, x.shape[-1], deviation=x.shape[-1] ** -0.5)
        return Linear(x, weight, self.values(rows, mean=0.5) if bias else None, **options).run()

    def norm(self, x, kind="layer", weight=True, bias=True, residual=None):
        weight = self.values(x.shape[-1], mean=1) if weight is True else weight
        norm = Norm(kind, 0.05, weight, self.values(x.shape[-1]) if bias else None)
        return Normalize(x, norm, residual).run()


def norms_left(backend, function, width=128, dtype="float16"):
    """The norm kernels in the graph of `function`, whose result must be the CPU's."""
    x = np.random.default_rng(1).normal(size=(width, width)).astype(NUMPY[dtype])
    found = backend.runner(lambda _, x: function(Parts("cuda", width, dtype), x)).submit(None, x).result()
    wanted = function(Parts("cpu", width, dtype), get_backend("cpu").upload(x)).numpy()
    assert_close(found.astype(np.float32), wanted.astype(np.float32), dtype)
    return sum("norm" in kind for kind in kinds(backend.gpu.graphs[-1]))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("weight", [True, None])
@pytest.mark.parametrize("offset", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_a_norm_between_products_is_folded(backend, kind, weight, offset, bias):
    def function(p, x):
        y = p.norm(p.linear(x, activation="relu", residual=x), kind, weight, offset)
        return p.linear(p.linear(y, bias, activation="tanh", gated=True), bias, residual=y)

    assert norms_left(backend, function) == 0


def test_a_norm_without_weight_is_folded_though_its_input_is_read_again(backend):
    assert norms_left(backend, lambda p, x: p.linear(p.norm(y := p.linear(x), weight=None), residual=y)) == 0


MUST_KEEP_ONE = {
    "is the output": lambda p, x: p.norm(p.linear(x)),
    "normalises an input": lambda p, x: p.linear(p.norm(x)),
    "follows another op": lambda p, x: p.linear(p.norm(p.linear(x) + 1)),
    "follows a gated product": lambda p, x: p.linear(p.norm(p.linear(x, gated=True))),
    "is l2": lambda p, x: p.linear(p.norm(p.linear(x), "l2", None, False)),
    "adds a residual": lambda p, x: p.linear(p.norm(p.linear(x), residual=x)),
    "has a weight that varies": lambda p, x: p.linear(p.norm(p.linear(x), weight=x.rows(0, 1).reshape(-1) * 0.5)),
    "shares its input": lambda p, x: p.linear(p.norm(y := p.linear(x)), residual=y),
    "has the output as its input": lambda p, x: (y := p.linear(x), p.linear(p.norm(y)))[0],
    "takes some rows": lambda p, x: p.linear(p.norm(p.linear(x).rows(8, 24))),
    "takes other rows": lambda p, x: p.linear(p.norm(p.linear(x).reshape(-1, 64))),
    "gives some rows": lambda p, x: p.linear(p.norm(p.linear(x)).rows(8, 24)),
    "gives other rows": lambda p, x: p.linear(p.norm(p.linear(x)).reshape(-1, 64)),
    "also feeds another op": lambda p, x: p.linear(y := p.norm(p.linear(x))) + y,
    "is read twice by one product": lambda p, x: p.linear(y := p.norm(p.linear(x)), residual=y),
    "is a weight": lambda p, x: Linear(x * 0.05, p.norm(p.linear(x))).run(),
    "meets a weight that varies": lambda p, x: Linear(p.norm(p.linear(x)), x * 0.05).run(),
    "meets a bias that varies": lambda p, x: Linear(
        p.norm(p.linear(x)), p.values(128, 128, deviation=0.05), x.rows(0, 1).reshape(-1)
    ).run(),
    "is added after an activation": lambda p, x: p.linear(x, activation="relu", residual=p.norm(p.linear(x))),
    "is added after a gate": lambda p, x: p.linear(x * 0.5, gated=True, residual=p.norm(p.linear(x))),
    "is the second into one product": lambda p, x: p.linear(p.norm(p.linear(x)), residual=p.norm(p.linear(x))),
    "is the second out of one product": lambda p, x: (
        p.linear(p.norm(y := p.linear(x), weight=None)) + p.linear(p.norm(y, "rms", None))
    ),
}


@pytest.mark.parametrize("case", MUST_KEEP_ONE)
def test_a_norm_is_kept_when_it(backend, case):
    assert norms_left(backend, MUST_KEEP_ONE[case]) == 1


@pytest.mark.parametrize(("width", "dtype"), [(96, "float16"), (128, "float32")])
def test_a_norm_is_kept_when_no_kernel_can_fold_it(backend, width, dtype):
    assert norms_left(backend, lambda p, x: p.linear(p.norm(p.linear(x))), width, dtype) == 1

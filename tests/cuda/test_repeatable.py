"""Each kernel gives the same bits on every replay, with dependent launch on and off. A race would show here."""

import numpy as np
import pytest

import warpnet as wn
from tests.cuda.folding import Chain
from tests.cuda.forcing import ATTENTION_KERNELS, GEMM_KERNELS, ROW_KERNELS, folds_norms, forced, needs_hopper, tile_of
from tests.ops.inputs import Inputs

pytestmark = pytest.mark.gpu

REPEATS = 200


def assert_repeats(run, inputs):
    """Two inputs alternate, so a kernel that read its input too early would see the other's leftovers."""
    with wn.use_kernels(dependent_launch=False):
        expected = [run(x) for x in inputs]
    assert all(np.isfinite(result.astype(np.float32)).all() for result in expected)
    expected = [result.tobytes() for result in expected]
    for dependent_launch in (True, False):
        with wn.use_kernels(dependent_launch=dependent_launch):
            differing = [turn for turn in range(REPEATS) if run(inputs[turn % 2]).tobytes() != expected[turn % 2]]
        assert not differing, f"{dependent_launch=}"


def assert_chain_repeats(kernel, make, shape, step, variant=1):
    """Three dependent launches of `step` in one graph."""
    graph = wn.graph(lambda x: step(step(step(x))))
    with forced(kernel, variant, blocks=6) as used:
        assert_repeats(lambda x: graph(x).numpy(), [make.tensor(make.normal(*shape)) for _ in range(2)])
    assert used


@pytest.mark.parametrize(("kernel", "dtype"), GEMM_KERNELS)
def test_linear(kernel, dtype):
    if folds_norms(kernel):
        chain = Chain(dtype, 384)
        with forced(kernel, variant=1, blocks=2) as used:
            assert_repeats(chain.run, [chain.make.normal(300, 384).astype(np.float32) for _ in range(2)])
        assert used
    else:
        make = Inputs("cuda", dtype)
        gated, width = "gated" in kernel, 1536 if "swapped" in kernel else 384  # enough to refill the deepest ring
        weight = make.tensor(make.normal(width << gated, width, deviation=0.5 * width**-0.5))
        shape = (8 if "gemv" in kernel else 300, width)
        for variant in (1, -1):
            assert_chain_repeats(
                kernel,
                make,
                shape,
                lambda x: wn.ops.linear(x, weight, activation="tanh" if gated else None, residual=x, gated=gated),
                variant,
            )


@pytest.mark.parametrize(("kernel", "dtype"), [pair for pair in GEMM_KERNELS if needs_hopper(pair[0])])
def test_a_result_does_not_depend_on_its_place_in_a_tile(kernel, dtype):
    """Tiles that overlap write some results twice, in no set order. The split kernel's overlap only sideways."""
    make, gated, k = Inputs("cuda", dtype), "gated" in kernel, 264

    def repeated(rows, columns, down, across):
        """The product of `down` copies of these many rows and `across` copies of these many columns."""
        x = np.tile(make.normal(rows, k), (down, 1))
        weight = make.normal(columns << gated, k, deviation=k**-0.5).repeat(across, 0)
        bias, residual = (
            make.normal(columns << gated).repeat(across),
            np.tile(make.normal(rows, columns), (down, across)),
        )
        x, weight, bias, residual = map(make.tensor, (x, weight, bias, residual))
        with forced(kernel, variant=-1) as used:
            result = wn.ops.linear(x, weight, bias, activation="gelu", residual=residual, gated=gated).numpy()
        assert used
        return result

    result = repeated(2003, 1, 1, 264)
    assert (result == result[:, :1]).all()
    if "split" in kernel:
        return
    result = repeated(1, 4104, 403, 1)
    assert (result == result[:1]).all()
    if folds_norms(kernel):
        chain = Chain(dtype, 320)
        with forced("gemm_pingpong_128x128"), forced("gemm_pingpong_gated_128x128"), forced(kernel):
            result = chain.run(np.tile(chain.make.normal(1, 320), (403, 1)))
        assert (result == result[0]).all()


@pytest.mark.parametrize(("kernel", "dtype"), ATTENTION_KERNELS)
def test_attention(kernel, dtype):
    shape = (2, 300, 2, tile_of(kernel).size)
    assert_chain_repeats(
        kernel, Inputs("cuda", dtype), shape, lambda x: wn.ops.attention(x, x, x, causal=True, scale=0.02)
    )


@pytest.mark.parametrize(("kernel", "dtype"), ROW_KERNELS)
def test_rows(kernel, dtype):
    step = (
        wn.ops.softmax
        if "softmax" in kernel
        else lambda x: wn.ops.layer_norm(x, None, residual=x if "sum" in kernel else None)
    )
    assert_chain_repeats(kernel, Inputs("cuda", dtype), (40, 2040), step)


def test_the_other_kernels():
    """Conversions, a broadcast, an activation and a transposing copy."""
    make = Inputs("cuda", "float16")
    row = make.tensor(make.normal(130, deviation=0.1), "float32")
    graph = wn.graph(lambda x: wn.ops.tanh(x.to(dtype="float32") * row).to(dtype="float16") @ x)
    assert_repeats(lambda x: graph(x).numpy(), [make.tensor(make.normal(130, 130)) for _ in range(2)])

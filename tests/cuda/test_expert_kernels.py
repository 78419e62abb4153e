"""The kernels for mixtures of experts: each one forced in turn, and all together in graphs."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.cuda import experts
from tests.ops.expert_cases import check_experts, make_experts
from tests.ops.foreign_cases import SOURCES
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core.program import record

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("kind", "form"), [(kind, form) for kind in experts.KINDS for form in experts.forms_of(kind)])
@pytest.mark.parametrize("case", range(len(experts.CASES)))
def test_kernel(case, kind, form, dtype):
    if kind == "wgmma" and get_backend("cuda").kernel_set != "hopper":
        pytest.skip("needs a Hopper GPU")
    experts.check_kind(kind, form, dtype, experts.CASES[case : case + 1])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_other_programs_formats(rows, source):
    check_experts("cuda", "bfloat16", rows=rows, count=2, active=2, sizes=(768, 256), form=source)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("form", ["plain", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 6, 100, 1500])
def test_a_graph_repeats_the_bits_of_eager_ops(rows, form, kernels):
    """Each layer depends on the last, so one early read would change the result. So would an order of summing."""
    op = make_experts(Inputs("cuda", "bfloat16"), rows, 16, 4, (512, 256), form, options={"bias", "gate"})[0]

    def layers(x):
        for _ in range(4):
            x = replace(op, x=x, residual=x).run()
        return [x]

    with wn.use_kernels(kernels):
        wanted = layers(op.x)[0].numpy()
        replay = get_backend("cuda").replayer(record(layers, get_backend("cuda"), [(op.x.shape, "float32")]))
        assert np.isfinite(wanted).all()
        for _ in range(20):
            replay([op.x * 2])
            assert_array_equal(replay([op.x])[0].numpy(), wanted)

"""A chain of linear layers and norms that uses every form of a folded norm, and its float64 answer."""

import numpy as np

from tests.ops import formulas
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core import ops
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Norm

# Seven roundings to the dtype lie along the chain; independent ones would add up to under three steps.
STEPS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


class Chain:
    """Post-norm: the first norm is both a product's input and a residual. Pre-norm: the second has no weight, and its
    input is also a residual. The last product but one is gated."""

    def __init__(self, dtype, width, kind="layer", mean=0.0, seed=0):
        self.dtype, self.kind, self.width = dtype, kind, width
        self.make = make = Inputs("cuda", dtype, seed)
        self.weights = [
            make.normal(rows, width, deviation=width**-0.5) for rows in (width, width, width, 2 * width, width)
        ]
        self.biases = [make.normal(len(weight), mean=0 if index else mean) for index, weight in enumerate(self.weights)]
        self.affine = make.normal(width, mean=1, deviation=0.3), make.normal(width)
        w, b, affine = (list(map(make.tensor, arrays)) for arrays in (self.weights, self.biases, self.affine))

        def function(_, x):
            first = ops.Normalize(ops.Linear(x, w[0], b[0]).run(), Norm(kind, 1e-5, *affine)).run()
            stream = ops.Linear(ops.Linear(first, w[1], b[1], "gelu").run(), w[2], b[2], residual=first).run()
            hidden = ops.Linear(ops.Normalize(stream, Norm(kind, 1e-5)).run(), w[3], b[3], "silu", gated=True).run()
            return ops.Linear(hidden, w[4], b[4], residual=stream).run()

        self.runner = get_backend("cuda").runner(function)

    def run(self, x):
        return self.runner.submit(None, x.astype(NUMPY[self.dtype])).result()

    def expected(self, x):
        def linear(x, index, activation=None, residual=None, gated=False):
            weight, bias = self.weights[index], self.biases[index]
            return formulas.linear(x, weight, bias, activation, residual, gated, self.dtype).values

        first = formulas.norm(linear(x, 0), self.kind, 1e-5, *self.affine).values
        stream = linear(linear(first, 1, "gelu"), 2, residual=first)
        hidden = linear(formulas.norm(stream, self.kind, 1e-5).values, 3, "silu", gated=True)
        return linear(hidden, 4, residual=stream)

    def check(self, rows, amplification=1.0):
        """Each row's relative error is within three steps, times what rounding a large mean costs."""
        x = self.make.normal(rows, self.width)
        expected = self.expected(x)
        errors = np.linalg.norm(self.run(x).astype(np.float64) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() <= 3 * amplification * STEPS[self.dtype], f"row {errors.argmax()} is off by {errors.max()}"

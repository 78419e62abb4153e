"""Time a decoder's steps in FP8 under each schedule: `python -m tuning.sweep_fp8 [SHAPE]`.

Figures and plans print as `sweep_decode`'s do.
"""

import argparse

from tuning.sweep_decode import PROJECTIONS, Step
from tuning.synthetic_network import SHAPES, RandomDecoder, RandomSource, entries, pages_of
from warpnet.backends import get_backend
from warpnet.backends.cuda.ops.linear.fp8_plans import Product, gemm_plans, project_plans
from warpnet.formats import FP8

_BATCHES = (1, 8, 16, 64, 128, 256, 512, 2048)
_LENGTH = 60
_LAYERS = 4  # enough that no weight stays in L2


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="8b", choices=SHAPES)
    shape, backend = SHAPES[parser.parse_args(arguments).shape]._replace(layers=_LAYERS), get_backend("cuda")
    model = RandomDecoder(RandomSource(backend), shape, pages_of(max(_BATCHES), _LENGTH), FP8)
    for batch in _BATCHES:
        (step := Step(model, entries(batch, _LENGTH), f"{batch} x {_LENGTH}", [])).report()
        for role in PROJECTIONS[:-1]:
            problem = step.usual[role][0]
            step.tune(role, (gemm_plans if isinstance(problem, Product) else project_plans)(problem, backend.target))


if __name__ == "__main__":
    main()

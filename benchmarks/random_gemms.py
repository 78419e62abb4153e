"""Time GEMMs of random shapes against cuBLAS: `python -m benchmarks.random_gemms [--count N] [--seed N]`.

They have the widths of real and made-up models, and ragged row counts. Each is timed as the listed ones are.
"""

import argparse
import random
import statistics

from benchmarks.harness import operands, shapes
from benchmarks.harness.cases import WARPNET
from benchmarks.parts.gemm import race
from tuning import sweep

_LOSSES = 0.85, 0.9, 0.95, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument(
        "--seed", type=int, default=2026, help="must differ from the seeds that the cost model was fitted with"
    )
    options = parser.parse_args()
    operands.start()
    ratios = {}
    for problem in sweep.layers(random.Random(options.seed), options.count):
        times = race(shape := shapes.Gemm(*problem[:3]))
        ratios[shape] = times["cuBLAS"] / times[WARPNET]
    print(f"{len(ratios)} products: geometric mean {statistics.geometric_mean(ratios.values()):.3f}x")
    print(", ".join(f"{sum(ratio < loss for ratio in ratios.values())} under {loss}x" for loss in _LOSSES))
    for shape in sorted(ratios, key=ratios.__getitem__)[:8]:
        print(f"{ratios[shape]:.3f}x  {shape}")


if __name__ == "__main__":
    main()

"""SPLADE: a weight for each token of the vocabulary, from a masked-language head's logits."""

from dataclasses import dataclass

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.tasks.layout import Layout


@dataclass(frozen=True)
class Splade:
    """sentence-transformers' SpladePooling."""

    sums: bool
    """Whether the tokens' weights are added. Otherwise the largest is kept, which the device finds among the logits."""
    logarithms: int

    @classmethod
    def read(cls, layout: Layout) -> "Splade":
        """The folder's module, or the one that sentence-transformers gives a plain masked-language model."""
        if not layout.is_sparse:
            return cls(sums=False, logarithms=1)
        config = layout.modules[0][1].config
        twice = config.choice("activation_function", ("relu", "log1p_relu"), "relu") == "log1p_relu"
        return cls(config.choice("pooling_strategy", ("max", "sum"), "max") == "sum", 2 if twice else 1)

    def __call__(self, logits: Array) -> dict[int, float]:
        """The weights above zero, by token id, from one input's rows of logits."""
        tokens = np.flatnonzero(logits.max(0) > 0)
        weights = np.maximum(logits[:, tokens], 0)
        for _ in range(self.logarithms):
            np.log1p(weights, weights)
        return dict(zip(tokens.tolist(), weights.sum(0).tolist(), strict=True))

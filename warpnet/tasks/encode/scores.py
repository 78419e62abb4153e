"""Logits to relevance scores and to probabilities, in float32 on the host."""

from collections.abc import Callable, Sequence

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core.dtypes import Array
from warpnet.tasks.encode.pooling import torch_class
from warpnet.tasks.layout import Layout

Activation = Callable[[Array], Array]
"""It may overwrite its argument: fresh memory for a batch of 1,000 labels costs more than the arithmetic."""

_FEW_LABELS = 16  # up to here, taking the largest again and again is quicker than sorting
_SMALLEST = float(np.finfo(np.float32).smallest_normal)


def identity(logits: Array) -> Array:
    """The logits as they are, for scores that need no activation."""
    return logits


def _sigmoid(logits: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -logits))
    return result


def softmax(logits: Array) -> Array:
    """Each row's probabilities, written over `logits`."""
    logits -= logits.max(1, keepdims=True)
    np.exp(logits, logits)
    logits /= logits.sum(1, keepdims=True)
    return logits


_ACTIVATIONS: dict[str, Activation] = {"Identity": identity, "Sigmoid": _sigmoid, "Softmax": softmax, "Tanh": np.tanh}


def rerank_activation(layout: Layout, labels: int) -> Activation:
    """The activation that a cross-encoder was saved with, wherever its version of sentence-transformers put it."""
    config = layout.transformer.config
    for source, key in (
        (layout.saved, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if key in source:
            return _ACTIVATIONS[torch_class(source, key, list(_ACTIVATIONS), "Identity")]
    return _sigmoid if labels == 1 else identity


def classify_activation(config: Config, labels: int) -> Activation:
    """The activation that transformers' classification pipelines choose."""
    problem = config.text("problem_type", "")
    if problem == "regression":
        return identity
    return _sigmoid if problem == "multi_label_classification" or labels == 1 else softmax


def distinct(labels: Sequence[str]) -> tuple[str, ...]:
    """`labels`, where a name that has come before gains its class's index, so that a dict keeps both."""
    names: dict[str, None] = {}
    for index, label in enumerate(labels):
        while label in names:
            label = f"{label} ({index})"
        names[label] = None
    return tuple(names)


def ranked(logits: Array, activation: Activation, labels: Sequence[str], top_k: int | None) -> list[dict[str, float]]:
    """Each row's best `top_k` labels and their scores. It may overwrite `logits`.

    Logits set the order, since scores can round to a tie. Equal logits keep the order of `labels`.
    """
    count, width = logits.shape
    kept, starts = min(top_k or width, width), np.arange(0, logits.size, width)
    if kept > _FEW_LABELS:
        order = np.argsort(-logits, kind="stable")[:, :kept]
        rows = zip(order.tolist(), activation(logits).take(order + starts[:, None]).tolist(), strict=True)
        return [{labels[index]: value for index, value in zip(*row, strict=True)} for row in rows]
    logits = np.ascontiguousarray(logits)
    flat, order, taken = logits.ravel(), np.empty((kept, count), np.intp), []
    for best in order:
        places = logits.argmax(1, best) + starts  # flat indices are several times quicker than pairs
        taken.append(flat[places])
        flat[places] = -np.inf
    places = order + starts
    flat[places] = taken
    results: list[dict[str, float]] = [{} for _ in range(count)]
    for indices, values in zip(order.tolist(), activation(logits).take(places).tolist(), strict=True):
        for result, index, value in zip(results, indices, values, strict=True):
            result[labels[index]] = value
    return results


def can_rank(probabilities: Array, top_k: int | None) -> bool:
    """Whether each row's best `top_k` are large enough for float32 to tell apart."""
    if probabilities.min(initial=1) >= _SMALLEST:
        return True
    width = probabilities.shape[1]
    return bool((probabilities >= _SMALLEST).sum(1).min() >= min(top_k or width, width))

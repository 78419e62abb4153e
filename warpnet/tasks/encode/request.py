"""What `Model` asks of the text and image encoders."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import InputTypeError

Outputs = Mapping[str, Callable[[Tensor, Sequences], Tensor]]
"""By name, each function from hidden states to a result."""


class Request(NamedTuple):
    """How to run one call's inputs."""

    output: str
    width: int
    progress: bool | None
    max_length: int | None
    prompt: str = ""
    prompt_is_default: bool = True
    """A checkpoint's default prompt is left off inputs that are not text, where a caller's own is refused."""
    pool_prompt: bool = True
    pairs: bool = False
    reranks: bool = False
    finish: Callable[[Array], Any] | None = None
    """Turns an input's rows of the output into its result. The results then form an array of objects."""
    per_token: bool = False
    """Whether the output has a row for each token, rather than for each input. It needs a `finish`."""
    logits_per_token: int = 0
    """How wide a row the output computes for each token, if that is wide enough to need smaller batches."""
    strings: str = "auto"
    """To a model that takes both kinds of input: whether strings are "texts", or "paths" of images."""


class Result(NamedTuple):
    """One float32 row for each input, or one object if the request has a `finish`."""

    rows: Array
    single: bool
    """Whether the caller gave one input rather than a collection."""
    cut: int = 0
    lengths: Sequence[int] = ()
    """The tokens of each input, if they were texts."""


def collection(inputs: Any, expected: str) -> list[Any] | Array:
    """Any ordered collection or iterator as a list, or as an array if it is an array of numbers."""
    if hasattr(inputs, "__array__") and not isinstance(inputs, np.generic):
        try:
            array = np.asarray(inputs)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputTypeError(f"inputs must be {expected}, on the host: {error}") from error
        if array.ndim:
            return list(array.tolist()) if array.dtype.kind in "OUST" else array
    elif isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | bytearray | Mapping | Set):
        return list(inputs)
    raise InputTypeError(f"inputs must be {expected}, got {type(inputs).__name__}")

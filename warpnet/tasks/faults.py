"""Errors and warnings that are about particular inputs of a call."""

import math
from typing import TypeVar

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import InputError, NumericError, WarpNetError, WarpNetWarning

E = TypeVar("E", bound=WarpNetError)


class TruncationWarning(WarpNetWarning):
    """`count` of a call's inputs had more than `max_length` tokens, and were cut."""

    def __init__(self, count: int, max_length: int) -> None:
        super().__init__(count, max_length)
        self.count = count
        self.max_length = max_length

    def __str__(self) -> str:
        inputs = "1 input was" if self.count == 1 else f"{self.count:,} inputs were"
        cure = "to use all of a long text, divide it with model.split(text)"
        return f"{inputs} cut to the model's limit of {self.max_length} tokens; {cure}"


def blame(kind: type[E], index: int, reason: str) -> E:
    """An error that reads "input `index` `reason`", and carries both as attributes."""
    error = kind(f"input {index} {reason}")
    vars(error).update(index=index, reason=reason)
    return error


def context_length_error(index: int, reason: str) -> InputError:
    """As `blame`, for an input that is too long. Its `code` is the one that OpenAI's clients look for."""
    error = blame(InputError, index, reason)
    vars(error).update(code="context_length_exceeded")
    return error


def require_finite(rows: Array, dtype: str, indices: range | Array) -> None:
    """Refuse results that hold an infinity or a NaN. The inputs `indices` have equal shares of `rows`."""
    if rows.size <= 4096 and rows.dtype == np.float32 and math.isfinite(np.vdot(rows, rows)):
        return  # a quicker test than the one below, which matters for a single input
    finite = np.isfinite(rows)
    if not finite.all():
        bad = np.flatnonzero(~finite.reshape(len(indices), -1).all(1))
        cure = (
            "the model's values overflow float16, so load it with dtype='bfloat16' or dtype='float32'"
            if dtype == "float16"
            else f"{dtype} has float32's range, so the checkpoint's weights are probably damaged"
        )
        raise blame(NumericError, int(np.asarray(indices)[bad].min()), f"has no finite result: {cure}")

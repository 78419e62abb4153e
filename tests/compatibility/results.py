"""Turns results into JSON values, and compares them with the recorded ones."""

import math
from pathlib import Path

import numpy as np

import warpnet as wn

DATA = Path(__file__).with_name("data")

# Results are float32 values under 10. Another BLAS, or another order of sums, moves them by about 1e-6.
TOLERANCE = 1e-4
_SAMPLED_VALUES = 12


def plain(value):
    """`value` as JSON can hold it. Of a large array it keeps evenly spaced values, and the mean magnitude of all."""
    if isinstance(value, wn.Tensor):
        return {"device": value.device, **plain(value.numpy())}
    if isinstance(value, np.ndarray):
        flat = value.astype(np.float64).ravel()
        sampled = flat[:: max(1, math.ceil(flat.size / _SAMPLED_VALUES))]
        magnitude = np.abs(flat).sum() / max(1, flat.size)
        return plain({"dtype": value.dtype.name, "shape": value.shape, "values": [*sampled], "magnitude": magnitude})
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return round(float(value), 6)
    return value


def differences(found, recorded, where=""):
    """Each place where `found` is not as recorded. A dict may have gained keys, since an addition breaks nothing."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        for key, item in recorded.items():
            yield from differences(found.get(key, "(missing)"), item, f"{where}/{key}")
    elif isinstance(recorded, list) and isinstance(found, list) and len(found) == len(recorded):
        for index, item in enumerate(recorded):
            yield from differences(found[index], item, f"{where}/{index}")
    elif not _is_same(found, recorded):
        yield f"{where} is {found!r}, and was {recorded!r}"


def _is_same(found, recorded):
    if isinstance(found, float) and isinstance(recorded, float):
        return abs(found - recorded) <= TOLERANCE
    return type(found) is type(recorded) and found == recorded


def caught(call, *arguments, **options):
    """The error that `call` raises."""
    try:
        call(*arguments, **options)
    except wn.WarpNetError as error:
        return error
    raise AssertionError(f"{call} refused nothing")


def kinds(error):
    """Which of the documented classes `error` belongs to. Its wording is free to improve."""
    own = [wn.InputError, wn.InputTypeError, wn.CheckpointError, wn.MissingFileError, wn.UnsupportedError]
    own += [wn.NumericError, wn.DeviceError, wn.OutOfMemoryError, wn.WarpNetError]
    own += [wn.WarpNetWarning, wn.TruncationWarning]
    built_in = [ValueError, TypeError, FileNotFoundError, NotImplementedError, FloatingPointError, RuntimeError]
    return {kind.__name__: True for kind in (*own, *built_in, MemoryError) if isinstance(error, kind)}


def refusal(call, *arguments, **options):
    """The classes of the error that `call` raises."""
    return kinds(caught(call, *arguments, **options))

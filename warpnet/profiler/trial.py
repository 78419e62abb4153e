"""One profiled call of a model's own task, and made-up inputs for it."""

from typing import Any

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.ops.speech import SAMPLE_RATE
from warpnet.profiler.report import Report
from warpnet.profiler.session import profile
from warpnet.tasks import Model

_LENGTH = 128
_NEW_TOKENS = 2  # the prompt's step gives one, and a decode step the other
_IDS = 2, 32  # in every vocabulary, and past the usual padding ids
_IMAGE = 224, 224, 3


def longest_input(model: Model) -> int:
    """The most tokens that an input of `profile_task` may have."""
    return model.context_length - _NEW_TOKENS * model.can_generate


def usual_length(model: Model) -> int:
    """The tokens in a made-up input when no length is asked for."""
    return min(_LENGTH, longest_input(model))


def made_up_inputs(model: Model, count: int, length: int, seed: int | None) -> Array:
    """`count` random images or seconds of noise if the model takes those, or else sequences of `length` token ids."""
    random = np.random.default_rng(seed)
    if model.can_transcribe:
        return random.normal(0, 0.1, (count, SAMPLE_RATE))
    if model.takes_images:
        return random.integers(256, size=(count, *_IMAGE), dtype=np.uint8)
    return random.integers(*_IDS, size=(count, length))


def profile_task(model: Model, inputs: Any, title: str) -> Report:
    """The profile of generating from, transcribing, classifying or embedding `inputs`, whichever the model is for."""
    with profile(title) as report:
        if model.can_generate:
            model.generate_batch(inputs, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
        elif model.can_transcribe:
            model.transcribe(list(inputs), max_new_tokens=_NEW_TOKENS, progress=False)
        else:
            (model.logits if model.labels else model.embed)(inputs, progress=False)
    return report

"""A profile of a served model, on made-up inputs, since users' own are none of the dashboard's business."""

import time
from typing import Any

import numpy as np

from warpnet.serve.body import Body
from warpnet.serve.refusals import invalid
from warpnet.tasks import Model

_MOST_INPUTS, _MOST_TOKENS = 64, 8192  # a profile shares the device with requests, so it must stay short
_LENGTH, _IDS, _IMAGE = 128, (2, 32), (224, 224, 3)
_NEW_TOKENS = 2  # the prompt's step gives one, and a decode step the other


def measure(model: Model, name: str, body: Body) -> dict[str, Any]:
    """Each pass as the profiler's JSON has it, less its single ops and with its roofline. It takes seconds."""
    from warpnet.profiler import profile

    most = model.context_length - _NEW_TOKENS * model.can_generate
    count, length = body.count("batch", _MOST_INPUTS) or 1, body.count("length", most) or min(_LENGTH, most)
    random = np.random.default_rng()  # the same prompt again would come from the cache
    inputs: Any
    if model.takes_images:
        inputs = random.integers(256, size=(count, *_IMAGE), dtype=np.uint8)
    elif count * length <= _MOST_TOKENS:
        inputs = random.integers(*_IDS, size=(count, length))
    else:
        raise invalid("length", f"batch times length must be at most {_MOST_TOKENS:,}, got {count * length:,}")
    with profile(name) as report:
        if model.can_generate:
            model.generate_batch(inputs, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
        else:
            (model.logits if model.labels else model.embed)(inputs, progress=False)
    passes = [part.to_dict() | {"roofline": report.roofline_svg(index)} for index, part in enumerate(report.passes)]
    for part in passes:
        del part["ops"]
    return {"model": name, "at": time.time(), "passes": passes}

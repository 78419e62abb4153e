"""A profile of a served model, on made-up inputs, since users' own are none of the dashboard's business."""

import time
from typing import Any

from warpnet.serve.dashboard.bodies import ProfileRequest
from warpnet.serve.errors import invalid
from warpnet.tasks import Model

_MOST_TOKENS = 8192  # a profile shares the device with requests, so it must stay short


def measure(model: Model, body: ProfileRequest) -> dict[str, Any]:
    """Each pass as the profiler's JSON has it, less its single ops and with its roofline. It takes seconds."""
    from warpnet.profiler import trial

    count = body.batch
    length = body.length or trial.usual_length(model)
    if not model.takes_images and count * length > _MOST_TOKENS:
        raise invalid("length", f"batch times length must be at most {_MOST_TOKENS:,}, got {count * length:,}")
    inputs = trial.made_up_inputs(model, count, length, seed=None)  # the same prompt again would come from the cache
    report = trial.profile_task(model, inputs, body.model)
    passes = [part.to_dict() | {"roofline": report.roofline_svg(index)} for index, part in enumerate(report.passes)]
    for part in passes:
        del part["ops"]
    return {"model": body.model, "at": time.time(), "passes": passes}

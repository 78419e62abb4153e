"""A tiny Whisper against transformers, on any device."""

import json
from queue import SimpleQueue

import numpy as np
import pytest

import warpnet as wn
from tests.speech import tiny
from warpnet.core.sampling import Sampling
from warpnet.engine import Request
from warpnet.engine.hearing import Window
from warpnet.tasks.model import parts_of

# Of a log-probability. The logits have a deviation of 2, and pass through about twenty roundings.
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.16}


def stored(name):
    return json.loads(tiny.ANSWERS.read_text())[name]


def check_scores(folder, device, dtype):
    """Three windows are encoded and scored together, and the middle one is the stored one."""
    transcriber, done = parts_of(wn.load(folder, device, dtype)).transcriber, SimpleQueue()
    hearing, length = transcriber.hearing, len(tiny.SCORED)
    slots = [hearing.take(wait=False) for _ in range(3)]
    hearing.encode(zip(slots, [Window(tiny.sound(1.5, seed), 200) for seed in (1, 0, 2)], strict=True))
    unruled = Sampling(reply_start=length, top_logprobs=0)
    requests = [Request([*tiny.SCORED], length, unruled, frozenset(), done.put, score_from=1, encoded=n) for n in slots]
    transcriber.engine().submit(requests)
    assert [done.get().error for _ in requests] == [None] * 3
    errors = [np.abs(np.subtract(request.logprobs, stored(folder.name)["logprobs"])).max() for request in requests]
    assert errors[1] < TOLERANCES[dtype] < min(errors[::2]), errors


def check_calls(folder, device):
    model, name = wn.load(folder, device, "float32"), folder.name
    for seed, ((seconds, options), wanted) in enumerate(zip(tiny.CALLS[name], stored(name)["calls"], strict=True)):
        found = model.transcribe(tiny.sound(seconds, seed), **options)
        assert (found.text, found.language, found.duration) == (wanted["text"], wanted["language"], seconds)
        # transformers lets a timestamp pass the recording's end.
        segments = wanted.get("segments", [[0, seconds, wanted["text"]]])
        assert found.segments == [pytest.approx((min(a, seconds), min(b, seconds), text)) for a, b, text in segments]

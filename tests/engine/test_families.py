"""Each family's reply is the same alone as in a batch whose prompts are chunked, run ahead and preempted."""

import pytest

from tests.engine.rig import change_traits
from tests.tasks.test_decoders import PROMPTS, SAMPLED, load
from warpnet.engine import cache

NAMES = (
    *("gemma2", "gemma3-multimodal", "gemma4-experts", "gemma4-unified", "gpt-oss", "granite-moe"),
    *("mistral3-multimodal", "mixtral-windowed", "qwen3-moe-awkward", "qwen3.5-moe", "smollm3"),
)


@pytest.mark.parametrize("name", NAMES)
def test_a_crowded_engine_gives_the_same_replies(name, device, monkeypatch):
    alone = load(f"decoders/{name}", device)
    wanted = [alone.generate(prompt, **SAMPLED) for prompt in PROMPTS]
    change_traits(monkeypatch, device, step_tokens=23, step_sequences=3, pads_to_buckets=True, runs_ahead=True)
    monkeypatch.setattr(cache, "_MOST_PAGES", 3)
    crowded = load(f"decoders/{name}", device)
    assert crowded.generate_batch(PROMPTS, **SAMPLED) == wanted
    assert crowded._generator.counters().preemptions

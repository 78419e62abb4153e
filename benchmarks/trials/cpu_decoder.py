"""One library's greedy reply on the CPU in float32, from a fresh process.

python -m benchmarks.trials.cpu_decoder LIBRARY MODEL
"""

import json
import sys
import time
from types import SimpleNamespace

_MESSAGES = [{"role": "user", "content": "Tell a long story about a lighthouse keeper who finds a map."}]
_WARM_UP_TOKENS, _TOKENS = 4, 128


def _warpnet(name: str) -> tuple[list[int], float]:
    import warpnet as wn

    model = wn.load(name, device="cpu", dtype="float32")
    for count in (_WARM_UP_TOKENS, _TOKENS):
        reply = model.generate(_MESSAGES, max_new_tokens=count, temperature=0)
    return reply.token_ids, reply.seconds - reply.first_token_seconds


def _transformers(name: str) -> tuple[list[int], float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        _MESSAGES, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    moments: list[float] = []
    streamer = SimpleNamespace(put=lambda _: moments.append(time.perf_counter()), end=lambda: None)
    with torch.inference_mode():
        for count in (_WARM_UP_TOKENS, _TOKENS):
            output = model.generate(**inputs, max_new_tokens=count, do_sample=False, streamer=streamer)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, moments[-1] - moments[-len(tokens)]


LIBRARIES = {"WarpNet": _warpnet, "transformers": _transformers}


def main(library: str, model: str) -> None:
    """Print the reply's tokens, and the seconds that each took after the first, as JSON."""
    tokens, seconds = LIBRARIES[library](model)
    print(json.dumps({"tokens": tokens, "step_seconds": seconds / (len(tokens) - 1)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

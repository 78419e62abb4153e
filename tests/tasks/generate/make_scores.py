"""Stores transformers' log-probabilities and greedy replies for a tiny Llama, in float32.

Run it with transformers installed: `python -m tests.tasks.generate.make_scores`.
"""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "data/tiny/decoders/llama"
SCORES = Path(__file__).with_name("scores.json")
PROMPT, NEW_TOKENS = [5, 9, 14, 3], 12


def settings(plain):
    """Keys of generation_config.json, each of which changes the reply `plain`."""
    first, second = list(dict.fromkeys(plain))[:2]
    return [
        {"eos_token_id": first, "min_new_tokens": 4},
        {"eos_token_id": [first, second], "min_length": 9},
        {"eos_token_id": second, "min_new_tokens": 5, "sequence_bias": [[[second], 50.0]]},
        {"suppress_tokens": [first, second]},
        {"begin_suppress_tokens": [first]},
        {"bad_words_ids": [[first], [second]], "eos_token_id": 0},
        {"sequence_bias": [[[first], -2.0], [[7], 3.0]], "repetition_penalty": 1.5},
    ]


def main():
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig()

    def generate(**keys):
        output = model.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, do_sample=False, **keys)
        return output[0, len(PROMPT) :].tolist()

    ids = np.random.default_rng(0).integers(3, model.config.vocab_size, 90).tolist()
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1).double()
    best, plain = rows.max(-1), generate()
    stored = {
        "ids": ids,
        "logprobs": rows[range(len(ids) - 1), ids[1:]].round(decimals=6).tolist(),
        "best_ids": best.indices.tolist(),
        "best_logprobs": best.values.round(decimals=6).tolist(),
        "plain": plain,
        "replies": [[keys, generate(**keys)] for keys in settings(plain)],
    }
    SCORES.write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main()

"""Cuts small checkpoints out of real decoders, around the layer in which their huge activations arise.

With torch and transformers installed: `python -m tests.models.cut_layers FOLDER`. Row i of a cut model's embedding is
what the real model feeds that layer at token i of a text, so the ids 0, 1, 2, ... reproduce its real activations.
Weights are stored in bfloat16, so that what a test measures is arithmetic and not their rounding.
"""

import copy
import sys
from pathlib import Path

# folder: the model, and as many layers as fit in 25 MB
MODELS = {
    "gpt2": ("openai-community/gpt2", 1),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
}
TOKENS = 256
TEXT = " ".join(
    f"On day {day} the {('ferry', 'mail boat', 'trawler')[day % 3]} left {day % 7} minutes late, and nobody minded."
    for day in range(30)
)


def cut(name, folder):
    """Save one of `MODELS` in `folder`."""
    import torch
    import transformers

    source, count = MODELS[name]
    whole = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    config = copy.deepcopy(whole.config)
    config.update({"num_hidden_layers": count, "vocab_size": TOKENS, "max_position_embeddings": TOKENS})
    config.update({"tie_word_embeddings": False, **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))})
    model = transformers.AutoModelForCausalLM.from_config(config)
    blocks, norm = ("h", "ln_f") if name == "gpt2" else ("layers", "norm")
    with torch.no_grad():
        states = whole(ids, output_hidden_states=True).hidden_states[:-1]
        first = int(torch.stack([state.abs().max() for state in states]).diff().argmax())
        kept = getattr(whole.base_model, blocks)[first : first + count]
        getattr(model.base_model, blocks).load_state_dict(kept.state_dict())
        getattr(model.base_model, norm).load_state_dict(getattr(whole.base_model, norm).state_dict())
        model.get_input_embeddings().weight.copy_(states[first][0])
        model.lm_head.weight.copy_(whole.lm_head.weight[ids[0]])
        if name == "gpt2":  # the states hold their positions already
            model.base_model.wpe.weight.zero_()
    model.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    for model_name in MODELS:
        cut(model_name, Path(sys.argv[1]) / model_name)

"""A decoder that reasons, calls tools and answers. Its next token depends only on the last, and some are phrases."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from tests.tasks.folders import TOKENIZER, update_json
from tests.tasks.text import descriptions

WIDTH = 320
QUESTION = [{"role": "user", "content": "When is high tide?"}]
THOUGHT, CHATTER, ANSWER = "Let me see.", "I do not know.", "High tide is at noon."
ARGUMENTS = [{"port": "Oban", "days": 2}, {"port": "Wick", "days": 1}]
TIDE = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["port", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The times of tides", "parameters": TIDE}}]

_CALLS = [f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': given})}\n</tool_call>" for given in ARGUMENTS]
_END, _TURN = "</s>", "<|im_start|>assistant\n"
# The prompt's last token chooses the script.
_TEMPLATE = (
    "{# <tool_call> </think> #}{{ tools | tojson if tools }}{{ reasoning_effort }}"
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.id }}={{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '<told>' if messages[-1].content == 'noon' else '<tools>' if tools else '<ask>' }}{{ 'TURN' }}"
).replace("TURN", _TURN)
_SCRIPTS = [
    ["<ask>" + _TURN, "<think>", THOUGHT, "</think>", CHATTER, _END],
    ["<tools>" + _TURN, _CALLS[0], "\n" + _CALLS[1], _END],
    ["<told>" + _TURN, ANSWER, _END],
]
_IF_CONSTRAINED = json.dumps(ARGUMENTS[0])


def make_folder(folder):
    description = descriptions.byte_level()
    vocab = description["model"]["vocab"]
    for text in (*(text for script in _SCRIPTS for text in script[:-1]), _IF_CONSTRAINED):
        vocab[text] = len(vocab)
        description["added_tokens"].append(descriptions.token(text, vocab[text], special=False))
    logits = np.full((WIDTH, WIDTH), -40, np.float32)  # by last token, then next
    logits[:, [vocab[_END], vocab[_IF_CONSTRAINED]]] = -10, -20
    for script in _SCRIPTS:
        for last, following in pairwise(script):
            logits[vocab[last], vocab[following]] = 0
    layer, blank, ones = "model.layers.0", np.zeros((64, WIDTH), np.float32), np.ones(WIDTH, np.float32)
    weights = {
        "model.embed_tokens.weight": np.eye(WIDTH, dtype=np.float32),
        "model.norm.weight": ones / WIDTH**0.5,
        "lm_head.weight": logits.T.copy(),
        **{f"{layer}.{name}_layernorm.weight": ones for name in ("input", "post_attention")},
        **{f"{layer}.{name}_proj.weight": blank for name in ("self_attn.q", "self_attn.k", "self_attn.v")},
        **{f"{layer}.{name}_proj.weight": blank for name in ("mlp.gate", "mlp.up")},
        **{f"{layer}.{name}_proj.weight": blank.T.copy() for name in ("self_attn.o", "mlp.down")},
    }
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **dict.fromkeys(("vocab_size", "hidden_size"), WIDTH),
        **dict.fromkeys(("intermediate_size", "head_dim"), 64),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-12,
        "eos_token_id": vocab[_END],
    }
    update_json(folder / "config.json", config)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    update_json(folder / TOKENIZER, {"chat_template": _TEMPLATE})
    return folder

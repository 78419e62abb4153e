"""A Llama whose next token depends only on the last, so that a test can say what it will write."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from tests.tasks.folders import update_json

WIDTH, CONTEXT = 64, 200
SPECIALS = ["<unk>", "<s>", "</s>", "<|end|>"]
SUN = [f"<0x{byte:02X}>" for byte in "🌞".encode()]
MERGES = [["x", "E"], ["D", "y"], ["▁", "a"], ["▁", "b"], ["▁", "c"]]
VOCAB = [*SPECIALS, *SUN, "<0x0A>", *"▁abcdefghijklmnopqrstuvwxyzEND:?1", *map("".join, MERGES)]
VOCAB += [token for byte in range(256) if (token := f"<0x{byte:02X}>") not in VOCAB]  # most lack weights
ID = {token: index for index, token in enumerate(VOCAB)}
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}?"

# What follows what. A chat's prompt ends in "?".
SCRIPTS = [
    ["?", "▁a", "▁b", "<|end|>", "▁c", "</s>"],
    ["g", "xE", "N", "Dy", "z", "</s>"],
    ["s", "t", *SUN, "u", "</s>"],
    ["l", "m", "l"],
]
ODDS = dict(zip("abcdef", [0.35, 0.25, 0.18, 0.12, 0.07, 0.03], strict=True))
"""What follows each of these letters."""


def sentencepiece():
    """A tokenizer.json in the style of Llama 2's."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ID[token], "content": token, **flags} for token in SPECIALS],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [ID["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {"type": "BPE", "vocab": ID, "merges": MERGES, "unk_token": "<unk>", "byte_fallback": True},
    }


def ids(*tokens):
    return [ID[token] for token in tokens]


def make_folder(folder, files=None, *, tokenizer=True, change=None):
    """The model, with settings added to `files`, and its weights passed to `change`."""
    logits = np.full((WIDTH, WIDTH), -40, np.float32)  # by last token, then next
    logits[:, ID["</s>"]] = -20
    for script in SCRIPTS:
        for last, following in pairwise(ids(*script)):
            logits[last, following] = 0
    logits[np.ix_(ids(*ODDS), ids(*ODDS))] = np.log(list(ODDS.values()))
    layer, blank, ones = "model.layers.0", np.zeros((WIDTH, WIDTH), np.float32), np.ones(WIDTH, np.float32)
    weights = {
        "model.embed_tokens.weight": np.eye(WIDTH, dtype=np.float32),
        "model.norm.weight": ones / WIDTH**0.5,
        "lm_head.weight": logits.T.copy(),
        **{f"{layer}.{name}_layernorm.weight": ones for name in ("input", "post_attention")},
        **{f"{layer}.self_attn.{name}_proj.weight": blank for name in "qkvo"},
        **{f"{layer}.mlp.{name}_proj.weight": blank for name in ("gate", "up", "down")},
    }
    if change:
        change(weights)
    save_file(weights, folder / "model.safetensors")
    config = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), WIDTH) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-12,
        "eos_token_id": ID["</s>"],
    }
    update_json(folder / "config.json", config)
    if tokenizer:
        (folder / "tokenizer.json").write_text(json.dumps(sentencepiece()))
        settings = {"bos_token": "<s>", "eos_token": {"content": "<|end|>"}, "chat_template": TEMPLATE}
        update_json(folder / "tokenizer_config.json", settings)
    for name, values in (files or {}).items():
        update_json(folder / name, values)
    return folder

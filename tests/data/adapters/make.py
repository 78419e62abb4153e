"""Makes LoRA adapters for the tiny checkpoints, and stores what peft computes with each, unmerged.

Run it with torch, transformers and peft installed: `python tests/data/adapters/make.py [FOLDER ...]`.
"""

import json
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
IDS = [5, 9, 2, 30, 17, 8, 44]
CAUSAL = "AutoModelForCausalLM", "CAUSAL_LM"
MULTIMODAL = "AutoModelForImageTextToText", "CAUSAL_LM"
CLASSIFIER = "AutoModelForSequenceClassification", "SEQ_CLS"
BODY = "AutoModel", None
VOCABULARY = ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"^model.layers.1.*up_proj": 1, "o_proj": 7}}


def parameters(*names):
    return {"target_modules": [], "target_parameters": list(names)}


# folder: base, (class, task), settings. The bases "phi3-longrope" and "gpt2" tie their LM heads.
ADAPTERS = {
    "all-linear": ("decoders/llama-3", CAUSAL, {"target_modules": "all-linear"}),
    "patterns": ("decoders/llama-3", CAUSAL, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "biases": ("decoders/llama-awkward", CAUSAL, {"target_modules": ["k_proj"], "bias": "all"}),
    "dora": ("decoders/llama-3", CAUSAL, {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    "gpt2-dora": ("decoders/gpt2", CAUSAL, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "tied-embedding": ("decoders/phi3-longrope", CAUSAL, {"target_modules": ["embed_tokens"]}),
    "tied-head": ("decoders/phi3-longrope", CAUSAL, {"target_modules": ["lm_head"]}),
    "tied-both": ("decoders/phi3-longrope", CAUSAL, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-copy": ("decoders/phi3-longrope", CAUSAL, {"target_modules": ["o_proj"], "modules_to_save": VOCABULARY[:1]}),
    "more-tokens": ("decoders/phi3-longrope", CAUSAL, {"target_modules": ["o_proj"], "modules_to_save": VOCABULARY}),
    "decoder-classifier": ("decoders/llama-3", CLASSIFIER, {"target_modules": ["v_proj"]}),
    "encoder-classifier": ("xlm-roberta", CLASSIFIER, {"target_modules": ["query", "value"]}),
    "qwen3.5-text": ("decoders/qwen3.5-multimodal", CAUSAL, {"target_modules": "all-linear"}),
    "qwen3.5-multimodal": (
        "decoders/qwen3.5-multimodal",
        MULTIMODAL,
        {"target_modules": ["in_proj_a", "qkv", "q_proj"]},
    ),
    "mistral3-multimodal": ("decoders/mistral3-multimodal", MULTIMODAL, {"target_modules": ["q_proj", "linear_1"]}),
    "gemma3-more-tokens": (
        "decoders/gemma3-multimodal",
        MULTIMODAL,
        {"target_modules": ["o_proj"], "modules_to_save": VOCABULARY},
    ),
    "mixtral-experts": ("decoders/mixtral-windowed", CAUSAL, {"target_modules": "all-linear"}),
    "granite-experts": ("decoders/granite-moe", CAUSAL, parameters("router.weight", "experts.gate_up_proj")),
    "gpt-oss-experts": ("decoders/gpt-oss", CAUSAL, parameters("1.mlp.experts.gate_up_proj", "experts.down_proj")),
    "gemma4-experts": ("decoders/gemma4-experts", MULTIMODAL, parameters("gate_up_proj", "down_proj")),
    "qwen3.5-experts": ("decoders/qwen3.5-moe", CAUSAL, parameters("gate_up_proj", "down_proj", "mlp.gate.weight")),
    "nomic-bert": ("nomic-bert", BODY, {"target_modules": "all-linear"}),
    "gte": ("gte", BODY, {"target_modules": ["q_proj", "v_proj", "o_proj", "gate_proj"], "use_dora": True}),
    "bert": ("bert-awkward", BODY, {"target_modules": ["dense", "word_embeddings"]}),
    "modernbert": ("modernbert-biased", BODY, {"target_modules": ["Wqkv", "Wi"]}),
}


def make(name, base, kind, settings):
    """Save one adapter, with its input and output in expected.safetensors."""
    torch.manual_seed(0)
    labels = {"num_labels": 4} if kind == CLASSIFIER else {}
    model = getattr(transformers, kind[0]).from_pretrained(HERE.parent / "tiny" / base, dtype="float32", **labels)
    model.set_experts_implementation("eager")  # the default takes only some widths
    if name.endswith("more-tokens"):
        model.resize_token_embeddings(51)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=kind[1], r=2, lora_alpha=3, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    ids, folder = torch.tensor([IDS]), HERE / name
    output = model(input_ids=ids)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(config) + "\n")
    values = output.last_hidden_state if kind == BODY else output.logits
    save_file({"ids": ids[0], "output": values[0]}, folder / "expected.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:] or ADAPTERS:
            make(name, *ADAPTERS[name])

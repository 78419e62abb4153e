"""Makes the tiny random checkpoints in this folder, and stores what transformers computes from each.

Run it with torch and transformers installed: `python tests/data/tiny/make.py [FOLDER ...]`. Weights are rounded
to values that float16 and bfloat16 both hold exactly, so every dtype runs the same model.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

VOCAB_SIZE = 48
KEPT_ROWS = 24  # of the hidden states, evenly spread, which keeps the stored answers small
EXPERTS_SPREAD = 0.02
LABELS = {"id2label": {0: "red", 1: "green", 2: "blue"}}
BODY = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT = {**BODY, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 40}
ROBERTA = {**TEXT, "type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1}
MODERNBERT = {
    **TEXT,
    "max_position_embeddings": 320,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1),
}
AWKWARD = {"hidden_size": 26, "num_attention_heads": 1, "intermediate_size": 33}
SHORT, LONG = (1, 7, 38, 16), (1, 7, 200, 65, 130)

# folder: class, config, sequence lengths or number of images
MODELS = {
    "bert": ("BertForSequenceClassification", {**TEXT, **LABELS}, SHORT),
    "bert-awkward": (
        "BertForPreTraining",
        {
            **TEXT,
            **AWKWARD,
            "hidden_size": 39,
            "num_attention_heads": 3,
            "hidden_act": "gelu_new",
            "layer_norm_eps": 0.01,
        },
        SHORT,
    ),
    "roberta": ("RobertaForSequenceClassification", {**ROBERTA, "num_hidden_layers": 1, "num_labels": 1}, SHORT),
    "xlm-roberta": ("XLMRobertaForMaskedLM", {**ROBERTA, **AWKWARD, "hidden_act": "silu", "pad_token_id": 0}, SHORT),
    "camembert": ("CamembertForTokenClassification", {**ROBERTA, **AWKWARD, "hidden_act": "relu"}, SHORT),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {
            "dim": 64,
            "n_heads": 1,
            "hidden_dim": 128,
            "n_layers": 1,
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": 40,
        },
        SHORT,
    ),
    "mpnet": ("MPNetForSequenceClassification", {**TEXT, **LABELS, "max_position_embeddings": 202}, LONG),
    "modernbert": (
        "ModernBertForSequenceClassification",
        {**MODERNBERT, **LABELS, "num_hidden_layers": 2, "local_attention": 128, "classifier_pooling": "mean"},
        LONG,
    ),
    "modernbert-biased": (
        "ModernBertForSequenceClassification",
        {
            **MODERNBERT,
            **AWKWARD,
            **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
            "num_hidden_layers": 4,
            "local_attention": 6,
            "global_rope_theta": 500.0,
            "local_rope_theta": 20.0,
            "classifier_activation": "silu",
        },
        SHORT,
    ),
    "nomic-bert": ("NomicBertForSequenceClassification", {**TEXT, **LABELS}, SHORT),
    "gte": ("GteForSequenceClassification", {**TEXT, "num_labels": 1}, SHORT),
    "gte-awkward": (
        "GteForMaskedLM",
        {
            **TEXT,
            **AWKWARD,
            "type_vocab_size": 0,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 1.5},
        },
        SHORT,
    ),
    "vit": ("ViTForImageClassification", {**BODY, **LABELS, "image_size": 32, "patch_size": 8}, 3),
    "vit-awkward": (
        "ViTModel",
        {**BODY, **AWKWARD, "image_size": [10, 17], "patch_size": 5, "num_channels": 1, "qkv_bias": False},
        2,
    ),
}

LLAMA = {
    **TEXT,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
SMALL = {**LLAMA, "hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
ONE_HEAD = {**LLAMA, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
GPT2 = {"vocab_size": VOCAB_SIZE, "n_positions": 200, "n_layer": 2, "bos_token_id": 1, "eos_token_id": 1}
ORIGINAL = "original_max_position_embeddings"

GRANITE = {"embedding_multiplier": 5.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 3.0}


def rope(kind, theta=1000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


MINISTRAL = {
    **SMALL,
    **rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1, **{ORIGINAL: 256}),
    "head_dim": 24,
    "max_position_embeddings": 1024,
}
GROWING = rope("yarn", factor=32.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **{ORIGINAL: 32})
GEMMA = {**SMALL, "intermediate_size": 32, "sliding_window": 70, "query_pre_attn_scalar": 100}
AWKWARD_GEMMA = {
    **GEMMA,
    "hidden_size": 18,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "query_pre_attn_scalar": 7,
    "intermediate_size": 21,
    "attention_bias": True,
    "rms_norm_eps": 0.01,
}
LARGE_GEMMA4 = {**AWKWARD_GEMMA, "attention_k_eq_v": True, "global_head_dim": 20, "num_global_key_value_heads": 1}
PIXTRAL = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "num_heads": 1,
    "intermediate_size": 8,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}


def delta_heads(count, key_count, size, key_size):
    """Random heads can give next to nothing, whose rounding their norm magnifies unless its epsilon is large."""
    names = ("num_value_heads", "num_key_heads", "value_head_dim", "key_head_dim")
    return {f"linear_{name}": value for name, value in zip(names, (count, key_count, size, key_size), strict=True)}


# folder in decoders/: class, config. Those named for a family alone have shapes that the GPU's fastest kernels take.
DECODERS = {
    "gemma2": (
        "Gemma2ForCausalLM",
        {**GEMMA, "head_dim": 144, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        {**GEMMA, "head_dim": 256, "sliding_window_pattern": 2, "final_logit_softcapping": 5.0},
    ),
    "gemma3-embedder": (
        "Gemma3TextModel",
        {**AWKWARD_GEMMA, "use_bidirectional_attention": True, "sliding_window": 12, "sliding_window_pattern": 2},
    ),
    "gemma3-multimodal": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": {
                **AWKWARD_GEMMA,
                "layer_types": ["full_attention", "sliding_attention"],
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_theta": 500.0,
                "rope_local_base_freq": 30.0,
            },
            "vision_config": {**PIXTRAL, "image_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 1,
        },
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        {
            **GEMMA,
            "hidden_size": 32,
            "num_attention_heads": 1,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "head_dim": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma4-experts": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": {
                **LARGE_GEMMA4,
                "hidden_size_per_layer_input": 0,
                "enable_moe_block": True,
                "num_experts": 5,
                "top_k_experts": 2,
                "moe_intermediate_size": 7,
            },
            "vision_config": {**PIXTRAL, "num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
        },
    ),
    "gemma4-unified": ("Gemma4UnifiedForConditionalGeneration", {"text_config": LARGE_GEMMA4}),
    "gpt2": ("GPT2LMHeadModel", {**GPT2, "n_embd": 64, "n_head": 1, "n_inner": 128}),
    "gpt2-awkward": (
        "GPT2LMHeadModel",
        {**GPT2, "n_embd": 26, "n_head": 2, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "gpt2-classifier": (
        "GPT2ForSequenceClassification",
        {**GPT2, **LABELS, "n_embd": 16, "n_head": 4, "scale_attn_weights": False, "pad_token_id": 1},
    ),
    "granite-awkward": (
        "GraniteForCausalLM",
        {**SMALL, **GRANITE, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        {
            **ONE_HEAD,
            **rope("yarn", factor=4.0, truncate=False, **{ORIGINAL: 64}),
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
            "sliding_window": 20,
            "swiglu_limit": 0.8,
        },
    ),
    "granite-moe": ("GraniteMoeForCausalLM", {**SMALL, **GRANITE, "num_local_experts": 5, "num_experts_per_tok": 3}),
    "granite-4": (
        "GraniteMoeHybridForCausalLM",
        {
            **LLAMA,
            **GRANITE,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
            "tie_word_embeddings": True,
        },
    ),
    "llama": (
        "LlamaForCausalLM",
        {**LLAMA, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
    "llama-3": (
        "LlamaForCausalLM",
        {**SMALL, **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 64})},
    ),
    "llama-awkward": (
        "LlamaForCausalLM",
        {
            **SMALL,
            **rope("linear", factor=2.5),
            **dict.fromkeys(("attention_bias", "mlp_bias"), True),
            "hidden_size": 33,
            "num_attention_heads": 3,
            "head_dim": 26,
            "intermediate_size": 21,
            "hidden_act": "gelu",
            "rms_norm_eps": 0.01,
        },
    ),
    "ministral3-windowed": ("Ministral3ForCausalLM", {**MINISTRAL, "sliding_window": 70}),
    "mistral3-multimodal": (
        "Mistral3ForConditionalGeneration",
        {"text_config": {**MINISTRAL, **GROWING, "model_type": "ministral3"}, "vision_config": PIXTRAL},
    ),
    "mistral": ("MistralForCausalLM", {**LLAMA, "num_attention_heads": 2, "head_dim": 64, "sliding_window": 70}),
    "mixtral-windowed": ("MixtralForCausalLM", {**SMALL, "num_local_experts": 3, "sliding_window": 70}),
    "mistral-bidirectional": ("MistralModel", {**SMALL, "is_causal": False, "sliding_window": 9}),
    "qwen2": ("Qwen2ForCausalLM", {**LLAMA, "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 64}),
    "qwen2-yarn": (
        "Qwen2ForCausalLM",
        {
            **SMALL,
            **rope("yarn", factor=4.0, **{ORIGINAL: 64}),
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 1,
        },
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        {**LLAMA, "num_attention_heads": 2, "num_key_value_heads": 1, **rope("default", 1e6)},
    ),
    "qwen3-embedder": ("Qwen3Model", {**SMALL, "head_dim": 24, "attention_bias": True}),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", {**SMALL, "head_dim": 8, "num_labels": 1}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**ONE_HEAD, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 3, "norm_topk_prob": True},
    ),
    "qwen3-moe-awkward": (
        "Qwen3MoeForCausalLM",
        {
            **SMALL,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "moe_intermediate_size": 9,
            "num_experts": 7,
            "num_experts_per_tok": 4,
            "hidden_act": "gelu",
        },
    ),
    "qwen3.5": (
        "Qwen3_5ForCausalLM",
        {**ONE_HEAD, **delta_heads(4, 1, 128, 128), "full_attention_interval": 2, "rms_norm_eps": 1e-4},
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeForCausalLM",
        {
            **SMALL,
            **delta_heads(2, 2, 8, 16),
            "head_dim": 32,
            "rms_norm_eps": 1e-3,
            "layer_types": ["full_attention", "linear_attention"],
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 24,
            "num_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "qwen3.5-multimodal": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": {
                **SMALL,
                **delta_heads(6, 2, 5, 10),
                **rope("yarn", factor=4.0, partial_rotary_factor=0.5, mrope_section=[2, 2, 2], **{ORIGINAL: 64}),
                "num_hidden_layers": 3,
                "full_attention_interval": 2,
                "head_dim": 24,
                "linear_conv_kernel_dim": 3,
                "attention_bias": True,
                "rms_norm_eps": 0.01,
                "tie_word_embeddings": True,
            },
            "vision_config": QWEN_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "smollm3": (
        "SmolLM3ForCausalLM",
        {
            **LLAMA,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 70,
        },
    ),
    "phi3": ("Phi3ForCausalLM", {**SMALL, "hidden_size": 96, "num_attention_heads": 1, "sliding_window": 33}),
    "phi3-longrope": (
        "Phi3ForCausalLM",
        {
            **SMALL,
            **rope(
                "longrope",
                partial_rotary_factor=0.75,
                short_factor=[1.0, 1.0, 1.1, 1.2, 1.5, 2.0],
                long_factor=[1.1, 1.5, 2.0, 3.0, 5.0, 8.0],
            ),
            ORIGINAL: 65,
            "tie_word_embeddings": True,
        },
    ),
}
DECODER_LENGTHS = (1, 3, 200, 65, 66, 60)
SHARDED = {"llama-3": "12KB"}


def randomise(model):
    """Weights that keep activations near 1, so that every layer, norm and bias matters to the result."""
    gain = (
        0.9 if hasattr(model.config.get_text_config(), "rms_norm_eps") else 1.2
    )  # a gate multiplies two layers' gains, and errors
    for name, parameter in model.named_parameters():
        values = torch.randn_like(parameter)
        if name.endswith("A_log"):  # heads that forget within a few tokens, and within a hundred
            values = torch.linspace(-4, 0, len(values))
        elif name.endswith("norm.weight") and not parameter.any():  # the model adds the 1
            values *= 0.3
        elif parameter.ndim == 1:
            values = 0.3 * values + (("norm" in name.lower() or ".ln_" in name) and name.endswith("weight"))
        elif "experts." in name:
            # Rounding can tip the choice between two experts, so they differ by only a little.
            values = (values[:1] + EXPERTS_SPREAD * torch.randn_like(parameter)) * gain / parameter.shape[-1] ** 0.5
        elif ".c_" in name:  # GPT-2's matrices are (in, out)
            values *= gain / len(parameter) ** 0.5
        elif "embeddings" not in name or "projection" in name:
            values *= 1 if "relative_attention_bias" in name else gain / parameter[0].numel() ** 0.5
        if "gemma4" in model.config.model_type and "q_norm" in name:  # which stands in for the scale of the scores
            values *= len(values) ** -0.5
        elif name.endswith("per_expert_scale"):  # alike, as the experts are
            values = 1.5 + EXPERTS_SPREAD * values
        parameter.copy_(values.bfloat16().half())
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_((0.5 + torch.rand(1)).bfloat16())


def text_inputs(config, lengths, random):
    """One dictionary for each sequence. Some ids are the padding token's, which RoBERTa's positions must notice."""
    for length in lengths:
        ids = random.integers(VOCAB_SIZE, size=(1, length))
        ids[0, 2::11] = 1 if config.pad_token_id is None else config.pad_token_id
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if config.model_type in ("bert", "nomic_bert"):
            inputs["token_type_ids"] = (np.arange(length)[None] > length // 2).astype(np.int64)
        yield inputs


def make(folder, class_name, settings, sizes):
    """Save one checkpoint, with its inputs and outputs in expected.safetensors."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings, attn_implementation="eager", experts_implementation="eager")
    model = model_class(config).eval()
    randomise(model)
    if config.model_type == "vit":
        height, width = np.broadcast_to(config.image_size, 2)
        pixels = random.integers(256, size=(sizes, height, width, config.num_channels), dtype=np.uint8)
        scale = random.uniform(0.005, 0.015, config.num_channels).astype(np.float32)
        offset = random.uniform(-1.5, -0.5, config.num_channels).astype(np.float32)
        stored = {"pixels": pixels, "scale": scale, "offset": offset}
        calls = [{"pixel_values": (pixels * scale + offset).transpose(0, 3, 1, 2)}]
    else:
        calls = list(text_inputs(config.get_text_config(), sizes, random))
        stored = {"lengths": np.array(sizes, np.int32)}
        for name, key in (("ids", "input_ids"), ("types", "token_type_ids")):
            if key in calls[0]:
                stored[name] = np.concatenate([call[key][0] for call in calls]).astype(np.int32)

    calls = [{key: torch.from_numpy(value) for key, value in call.items()} for call in calls]
    hidden = torch.cat([model.base_model(**call).last_hidden_state.flatten(0, 1) for call in calls]).numpy()
    stored["rows"] = np.unique(np.linspace(0, len(hidden) - 1, KEPT_ROWS).astype(np.int32))
    stored["hidden"] = hidden[stored["rows"]]
    if class_name.endswith(("ForSequenceClassification", "ForImageClassification")):
        stored["logits"] = torch.cat([model(**call).logits for call in calls]).numpy()
    if class_name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        stored["token_logits"] = torch.cat([model(**call).logits[0] for call in calls]).numpy()[stored["rows"]]

    shutil.rmtree(folder, ignore_errors=True)
    dtype = torch.bfloat16 if config.model_type in ("modernbert", "llama", "qwen3") else torch.float16
    model.to(dtype).save_pretrained(folder, max_shard_size=SHARDED.get(folder.name, "1GB"))
    save_file(stored, folder / "expected.safetensors")


if __name__ == "__main__":
    recipes = MODELS | {f"decoders/{name}": (*recipe, DECODER_LENGTHS) for name, recipe in DECODERS.items()}
    with torch.no_grad():
        for name in sys.argv[1:] or recipes:
            make(Path(__file__).parent / name, *recipes[name])

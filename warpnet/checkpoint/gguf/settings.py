"""A GGUF file's metadata, as the config.json, generation_config.json and chat templates of the original model."""

from collections.abc import Mapping
from typing import Any

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf import embedders, gemma, qwen35
from warpnet.checkpoint.gguf.blocks import FLOAT_TYPES
from warpnet.checkpoint.gguf.container import Stored
from warpnet.checkpoint.gguf.experts import expert_settings
from warpnet.checkpoint.keys import KeyTable
from warpnet.errors import CheckpointError

Json = dict[str, Any]

# Each architecture, and its class in transformers. Mistral's and Mixtral's files say "llama".
ARCHITECTURES = {
    "gemma-embedding": "Gemma3TextModel",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt-oss": "GptOssForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral3": "Ministral3ForCausalLM",
    "nomic-bert": "NomicBertModel",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen35": "Qwen3_5ForCausalLM",
    "qwen35moe": "Qwen3_5MoeForCausalLM",
    "qwen3moe": "Qwen3MoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # types of token; the last two were added, as special or not

_YARN = {
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# The keys that start with the architecture's name.
_KEYS = KeyTable(
    applied=(
        *("block_count", "context_length", "embedding_length", "feed_forward_length", "attention.head_count"),
        *("attention.head_count_kv", "attention.key_length", "attention.value_length", "attention.causal"),
        *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon", "attention.sliding_window"),
        *("rope.dimension_count", "rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"),
        *("rope.scaling.original_context_length", "rope.scaling.attn_factor", *_YARN),
        "pooling_type",
        *("rope.scaling.yarn_log_multiplier", "expert_count", "expert_used_count", "expert_feed_forward_length"),
    ),
    harmless=("vocab_size", "classifier.output_labels", "rope.scaling.finetuned"),
    refused={
        "expert_shared_count": "it reads no shared experts for this architecture",
        **dict.fromkeys(
            ("rope.scaling.yarn_ext_factor", "rope.dimension_sections", "deepstack_mapping"),
            "load the original checkpoint",
        ),
    },
)
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Further keys that one architecture accounts for. Granite 4's files size Mamba layers even where there are none.
_OWN_KEYS = {
    "granite": (
        *(*_MULTIPLIERS, "expert_shared_feed_forward_length", "ssm.conv_kernel", "ssm.state_size"),
        *("ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
    ),
    **dict.fromkeys(gemma.MODEL_TYPES, gemma.KEYS),
    "granitemoe": tuple(_MULTIPLIERS),
    "mistral3": ("attention.temperature_scale",),
    **dict.fromkeys(qwen35.MODEL_TYPES, qwen35.KEYS),
    "smollm3": ("attention.rope_pattern",),
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A file states one end token even where the original has several, so llama.cpp knows the others by their text.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
_HARMONY_END_TOKENS = ("<|return|>", "<|call|>", "<|endoftext|>")  # gpt-oss's reply goes on after an <|end|>


def section(metadata: Config, prefix: str) -> Config:
    """The keys that start with `prefix`, without it."""
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Config(values, metadata.source, prefix)


def model_config(metadata: Config, tensors: Mapping[str, Stored]) -> Json:
    """config.json."""
    metadata.choice("general.type", ("model",), "model")
    rotations = (key for key in metadata.values if key.startswith("prism."))
    metadata.refuse("these weights need their inputs rotated, so use another file", *rotations)
    architecture = metadata.choice("general.architecture", ARCHITECTURES)
    own = section(metadata, f"{architecture}.")
    applied = (*_KEYS.applied, *_OWN_KEYS.get(architecture, ()))
    refused = {key: advice for key, advice in _KEYS.refused.items() if key not in applied}
    KeyTable(applied, _KEYS.harmless, refused).check(own)
    if architecture not in ("nomic-bert", "gemma-embedding") and not own.flag("attention.causal", True):
        raise own.unsupported("attention.causal", "load this embedder from its original checkpoint")
    class_name = ARCHITECTURES[architecture]
    if own.values.get("pooling_type") and "output.weight" not in tensors:  # an embedder, which has no LM head
        class_name = class_name.replace("ForCausalLM", "Model")
    config = {
        "model_type": architecture,
        "architectures": [class_name],
        "vocab_size": _rows(metadata, tensors, "token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "hidden_size": own.integer("embedding_length"),
        "num_hidden_layers": own.integer("block_count", maximum=len(tensors)),
        "num_attention_heads": own.integer("attention.head_count"),
        "max_position_embeddings": own.integer("context_length"),
    }
    if architecture == "nomic-bert":
        return config | embedders.nomic_settings(own, tensors)
    if architecture in gemma.MODEL_TYPES:
        config |= _llama_style(architecture, *gemma.as_llamas(architecture, own, tensors))
        return config | gemma.settings(architecture, own, tensors, config)
    if architecture != "gpt2":
        config |= _llama_style(architecture, own, tensors)
        return config | _particular(architecture, own, config) | expert_settings(architecture, own, config)
    # The converter states the usual width of an MLP, whatever the model's is.
    inner = _rows(metadata, tensors, "blk.0.ffn_up.weight")
    return config | {"n_inner": inner, "layer_norm_epsilon": own.number("attention.layer_norm_epsilon")}


def _rows(metadata: Config, tensors: Mapping[str, Stored], name: str) -> int:
    if name not in tensors:
        raise CheckpointError(f"{metadata.source} has no tensor {name!r}, so it is not a whole model")
    return tensors[name].shape[0]


def _llama_style(architecture: str, own: Config, tensors: Mapping[str, Stored]) -> Json:
    heads, kv_heads = own.integer("attention.head_count"), own.values.get("attention.head_count_kv")
    if isinstance(kv_heads, list) and len(set(kv_heads)) == 1:  # one for each layer
        own.values["attention.head_count_kv"] = kv_heads[0]
    size = own.integer("attention.key_length", own.integer("embedding_length") // heads)
    if own.integer("attention.value_length", size) != size:
        raise own.unsupported("attention.value_length", f"values must be as wide as keys, {size}")
    turning = own.integer("rope.dimension_count", size, maximum=size)
    if turning != size and architecture not in ("phi3", *qwen35.MODEL_TYPES):
        raise own.unsupported("rope.dimension_count", f"this family rotates whole heads, of {size}")
    config = {
        "intermediate_size": own.integer(own.alias("feed_forward_length", "expert_feed_forward_length")),
        "num_key_value_heads": own.integer("attention.head_count_kv", heads),
        "head_dim": size,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_theta": own.positive("rope.freq_base", 10_000.0),
        "partial_rotary_factor": min((turning + 0.5) / size, 1),  # the half keeps rounding from losing an element
        **_rope_scaling(own, tensors),
    }
    if window := own.integer("attention.sliding_window", 0, minimum=0):
        if architecture not in ("llama", "phi3", "gpt-oss"):
            raise own.unsupported("attention.sliding_window", "the file does not say which layers have the window")
        config |= {"sliding_window": window, "model_type": "mistral" if architecture == "llama" else architecture}
    return config


def _particular(architecture: str, own: Config, config: Json) -> Json:
    """The settings that only one family has."""
    if architecture in ("granite", "granitemoe"):
        if not own.flag("rope.scaling.finetuned", True):
            raise own.unsupported("rope.scaling.finetuned", "it runs Granite only with rotary positions")
        multipliers = {name: own.positive(key) for key, name in _MULTIPLIERS.items() if key in own}
        inner = own.integer("expert_shared_feed_forward_length", 0, minimum=0) or config["intermediate_size"]
        return {"attention_multiplier": config["head_dim"] ** -0.5, "intermediate_size": inner} | multipliers
    if architecture in qwen35.MODEL_TYPES:
        return qwen35.settings(architecture, own, config["num_hidden_layers"])
    if architecture == "mistral3":
        growth = {"llama_4_scaling_beta": own.number("attention.temperature_scale", 0)}
        original = {"original_max_position_embeddings": own.values.get("rope.scaling.original_context_length")}
        return {"model_type": "ministral3", "rope_parameters": config.get("rope_parameters", {}) | growth | original}
    return {"no_rope_layers": own.values.get("attention.rope_pattern")} if architecture == "smollm3" else {}


def _rope_scaling(own: Config, tensors: Mapping[str, Stored]) -> Json:
    kind = own.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = 1 if kind == "none" else own.number(own.alias("rope.scaling.factor", "rope.scale_linear"), 1) or 1
    context, gain = own.integer("context_length"), own.positive("rope.scaling.attn_factor", 1)
    original = own.integer("rope.scaling.original_context_length", context)
    divisors, short, long = (_factors(own, tensors, name) for name in ROPE_TENSORS)
    if divisors:  # Llama 3's scaling, which is LongRoPE with the same factors at every length
        short, long, original = divisors, divisors, context
    if short or long or kind == "longrope":
        if factor != 1:
            raise own.unsupported("rope.scaling.factor", "the file also has a factor for each frequency")
        scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain}
    elif gain != 1:
        raise own.unsupported("rope.scaling.attn_factor", "it applies only with a factor for each frequency")
    elif factor == 1:
        return {}
    else:
        scaling = {"rope_type": kind, "factor": factor} | {_YARN[key]: own.values[key] for key in _YARN if key in own}
        scaling |= {"mscale": 1, "mscale_all_dim": own.number("rope.scaling.yarn_log_multiplier", 0)}
    return {"rope_parameters": scaling, "original_max_position_embeddings": original}


def _factors(own: Config, tensors: Mapping[str, Stored], name: str) -> list[float] | None:
    if (tensor := tensors.get(name)) is None:
        return None
    if tensor.type not in FLOAT_TYPES or len(tensor.shape) > 1 or tensor.shape[0] > own.integer("embedding_length"):
        raise CheckpointError(f"{own.source}: tensor {name!r} must hold a float for each rotary frequency")
    return [float(factor) for factor in tensor.data]


def vocabulary(metadata: Config) -> tuple[list[str], list[int]]:
    """Each token's text and type. Some files call an end token normal, and llama.cpp takes it as special too."""
    tokens = metadata.texts("tokenizer.ggml.tokens")
    types, ends = for_each_token(metadata, "tokenizer.ggml.token_type", int, NORMAL), frozenset(_END_TOKENS)
    return tokens, [
        CONTROL if token in ends and kind == NORMAL else kind for token, kind in zip(tokens, types, strict=True)
    ]


def for_each_token(metadata: Config, key: str, kind: type, default: object) -> list[Any]:
    """An array with a value of this `kind` for each token."""
    count = len(metadata.values.get("tokenizer.ggml.tokens", ()))
    values = metadata.values.get(key, [default] * count)
    if not isinstance(values, list) or len(values) != count or (values and type(values[0]) is not kind):
        raise metadata.invalid(key, f"an array of {count:,} {kind.__name__}s, one for each token")
    return values


def generation_config(metadata: Config, vocab_size: int) -> Json:
    """generation_config.json."""
    tokens, types = vocabulary(metadata)
    if len(tokens) > vocab_size:
        raise CheckpointError(f"{metadata.source} has {len(tokens):,} tokens, but embeds only {vocab_size:,}")
    keys = [key for name in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{name}_token_id") in metadata]
    ends = [metadata.integer(key, minimum=0, maximum=vocab_size - 1) for key in keys]
    known = _HARMONY_END_TOKENS if "<|call|>" in tokens and "<|return|>" in tokens else _END_TOKENS
    ends += [index for index, kind in enumerate(types) if kind in (CONTROL, USER_DEFINED) and tokens[index] in known]
    stated = section(metadata, "general.sampling.")
    KeyTable(applied=(*_SAMPLING, "penalty_repeat")).check(stated)
    sampling = {name: stated.values[key] for key, name in _SAMPLING.items() if key in stated}
    return sampling | {
        "do_sample": bool(sampling),
        "repetition_penalty": stated.values.get("penalty_repeat"),
        "suppress_tokens": metadata.values.get("tokenizer.ggml.suppress_tokens"),
        "eos_token_id": list(dict.fromkeys(ends)) or None,
    }


def tokenizer_config(metadata: Config) -> Json:
    """The part of tokenizer_config.json that is not about tokens."""
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {"chat_template": {name: text for name, key in keys.items() if (text := metadata.text(key, ""))}}

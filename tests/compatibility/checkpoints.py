"""Tiny checkpoints made from a seed. They share nothing with other tests, so the recorded results stay valid."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

WIDTH = 64
WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "##s", *string.ascii_lowercase, *":."]
DECODER_TOKENS = ["<end>", *string.ascii_lowercase, *"ĠĊ:.,?", "th", "the", "at"]  # Ġ is a space, and Ċ a line end
CHAT_TEMPLATE = (
    "{{ greeting | default('') }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def values(seed, *shape):
    """Float32 values from -1 to 1 that are the same everywhere: NumPy never changes RandomState's integers."""
    return (np.random.RandomState(seed).randint(-512, 513, shape) / 512).astype(np.float32)


def make_all(folder):
    """Writes each checkpoint to a subfolder of its name."""
    _embedder(folder / "embedder")
    _bert(folder / "classifier", labels=["red", "green", "blue"])
    _bert(folder / "reranker", labels=["relevance"])
    _vit(folder / "vit")
    _llama(folder / "llama")
    _gpt2(folder / "gpt2")
    return folder


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _write_model(folder, config, shapes):
    _write_json(folder / "config.json", config)
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        is_norm_weight = len(shape) == 1 and name.endswith("weight")
        weights[name] = values(seed, *shape) / 4 + (1 if is_norm_weight else 0)
    save_file(weights, folder / "model.safetensors")


def _linear(name, outputs=WIDTH):
    return {f"{name}.weight": (outputs, WIDTH), f"{name}.bias": (outputs,)}


def _norm(name):
    return {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}


def _encoder_config(model_type, architecture, labels):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "id2label": dict(enumerate(labels)),
    }


def _bert(folder, labels):
    layer = "bert.encoder.layer.0"
    shapes = {
        "bert.embeddings.word_embeddings.weight": (len(WORD_PIECES), WIDTH),
        "bert.embeddings.position_embeddings.weight": (32, WIDTH),
        "bert.embeddings.token_type_embeddings.weight": (2, WIDTH),
    }
    for name in ("bert.embeddings", f"{layer}.attention.output", f"{layer}.output"):
        shapes |= _norm(f"{name}.LayerNorm")
    for name in ("query", "key", "value"):
        shapes |= _linear(f"{layer}.attention.self.{name}")
    for name in (f"{layer}.attention.output", f"{layer}.intermediate", f"{layer}.output", "bert.pooler"):
        shapes |= _linear(f"{name}.dense")
    if labels:
        shapes |= _linear("classifier", len(labels))
    config = _encoder_config("bert", "BertForSequenceClassification" if labels else "BertModel", labels)
    _write_model(folder, config | {"vocab_size": len(WORD_PIECES), "max_position_embeddings": 32}, shapes)
    (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in WORD_PIECES))


def _embedder(folder):
    _bert(folder, labels=[])
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    _write_json(folder / "modules.json", modules)
    _write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": 16})
    _write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "q: "}})


def _vit(folder):
    layer = "vit.encoder.layer.0"
    shapes = {
        "vit.embeddings.cls_token": (1, 1, WIDTH),
        "vit.embeddings.position_embeddings": (1, 5, WIDTH),
        "vit.embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 8, 8),
        "vit.embeddings.patch_embeddings.projection.bias": (WIDTH,),
        **_linear("classifier", 2),
    }
    for name in ("vit.layernorm", f"{layer}.layernorm_before", f"{layer}.layernorm_after"):
        shapes |= _norm(name)
    for name in ("query", "key", "value"):
        shapes |= _linear(f"{layer}.attention.attention.{name}")
    for name in ("attention.output", "intermediate", "output"):
        shapes |= _linear(f"{layer}.{name}.dense")
    config = _encoder_config("vit", "ViTForImageClassification", ["day", "night"])
    _write_model(folder, config | {"image_size": 16, "patch_size": 8, "num_channels": 3}, shapes)
    _write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 16})


def _llama(folder):
    """Its MLP's width and its vocabulary are no multiples of a tile, so its saves hold padding."""
    vocabulary, inner = len(DECODER_TOKENS), 96
    shapes = {
        "model.embed_tokens.weight": (vocabulary, WIDTH),
        "model.norm.weight": (WIDTH,),
        "lm_head.weight": (vocabulary, WIDTH),
    }
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {
            f"{layer}.input_layernorm.weight": (WIDTH,),
            f"{layer}.self_attn.q_proj.weight": (WIDTH, WIDTH),
            f"{layer}.self_attn.k_proj.weight": (WIDTH // 2, WIDTH),
            f"{layer}.self_attn.v_proj.weight": (WIDTH // 2, WIDTH),
            f"{layer}.self_attn.o_proj.weight": (WIDTH, WIDTH),
            f"{layer}.post_attention_layernorm.weight": (WIDTH,),
            f"{layer}.mlp.gate_proj.weight": (inner, WIDTH),
            f"{layer}.mlp.up_proj.weight": (inner, WIDTH),
            f"{layer}.mlp.down_proj.weight": (WIDTH, inner),
        }
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": WIDTH,
        "intermediate_size": inner,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_hidden_layers": 2,
        "max_position_embeddings": 160,
        "eos_token_id": 0,
    }
    _write_model(folder, config, shapes)
    _write_tokenizer(folder, chat_template=CHAT_TEMPLATE)


def _gpt2(folder):
    layer = "transformer.h.0"
    shapes = {"transformer.wte.weight": (len(DECODER_TOKENS), WIDTH), "transformer.wpe.weight": (32, WIDTH)}
    for name in ("transformer.ln_f", f"{layer}.ln_1", f"{layer}.ln_2"):
        shapes |= _norm(name)
    sizes = {"attn.c_attn": (64, 192), "attn.c_proj": (64, 64), "mlp.c_fc": (64, 128), "mlp.c_proj": (128, 64)}
    for name, (inputs, outputs) in sizes.items():
        shapes |= {f"{layer}.{name}.weight": (inputs, outputs), f"{layer}.{name}.bias": (outputs,)}
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": len(DECODER_TOKENS),
        "n_embd": WIDTH,
        "n_inner": 128,
        "n_head": 1,
        "n_layer": 1,
        "n_positions": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    _write_model(folder, config, shapes)
    _write_tokenizer(folder)


def _write_tokenizer(folder, **settings):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {token: index for index, token in enumerate(DECODER_TOKENS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<end>", **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["t", "h"], ["th", "e"], ["a", "t"]]},
    }
    _write_json(folder / "tokenizer.json", tokenizer)
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    _write_json(folder / "tokenizer_config.json", settings)

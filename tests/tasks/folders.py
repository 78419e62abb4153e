"""Model folders made from the tiny checkpoints, and inputs for them. `make_answers` gives the same to the peers."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TINY = Path(__file__).parents[1] / "data" / "tiny"
ANSWERS = Path(__file__).with_name("answers.safetensors")

WORDS = ["the", "cat", "Cat", "sat", "query", "passage", ":", "1", "2", "é", "##s", "##at", "##e", "##1", "."]
BERT_VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
MERGES = ["Ġ c", "a t", "Ġc at", "t h", "th e", "Ġ s", "Ġs at"]
BPE_VOCAB = [*ROBERTA_SPECIALS, *string.ascii_lowercase, *"ĠC12:.Ã©", *(merge.replace(" ", "") for merge in MERGES)]

LONG = "the cat sat " * 20
TEXTS = ["the Cat sat.", "", " cafés  12 é", "a [SEP] b <pad> c <mask>", "cats", LONG]
PAIRS = [("a", "b"), ("the cat", ""), ("cat", LONG), (LONG, "sat"), (LONG, "a " * 50), ("b " * 60, LONG)]

OLD = "sentence_transformers.models."
NEW = {
    "Transformer": "sentence_transformers.base.modules.transformer.",
    "Pooling": "sentence_transformers.sentence_transformer.modules.pooling.",
    "Dense": "sentence_transformers.base.modules.dense.",
    "Normalize": "sentence_transformers.base.modules.normalize.",
}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
FLAGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"
SAVED, SETTINGS, TOKENIZER = "config_sentence_transformers.json", "sentence_bert_config.json", "tokenizer_config.json"
PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "query"}


def pooling(mode="mean", **others):
    return "Pooling", {"embedding_dimension": 64, "pooling_mode": mode, **others}


def old_pooling(*flags, **others):
    return "Pooling", {"word_embedding_dimension": 64, **{f"pooling_mode_{flag}": True for flag in flags}, **others}


def dense(columns, rows, **others):
    return "Dense", {"in_features": columns, "out_features": rows, **others}


NORMALIZE = ("Normalize", None)
ON_TOKENS = {"module_input_name": "token_embeddings"}

# Chat templates that the byte-pair vocabulary can spell.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'go' if add_generation_prompt }}."
)
PARTS_TEMPLATE = TEMPLATE.replace("m.content", "m.content[0].text")
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
MESSAGES = {"modality_config": {"text": FORWARD, "message": FORWARD}, "module_output_name": "token_embeddings"}


def with_template(template=TEMPLATE, settings=MESSAGES, **tokenizer):
    return {
        "base": "decoders/qwen3-embedder",
        "files": {TOKENIZER: {"chat_template": template, **tokenizer}, SETTINGS: settings, SAVED: PROMPTS},
        "modules": [pooling(["mean", "lasttoken"], embedding_dimension=32, include_prompt=False)],
    }


EMBEDDERS = {
    "plain": {},
    "plain roberta": {"base": "roberta"},
    "old flags": {"modules": [old_pooling(*reversed(FLAGS))]},
    "no flag": {"modules": [old_pooling(pooling_mode_mean_tokens=False), NORMALIZE]},
    "new key wins": {"modules": [old_pooling("max_tokens", pooling_mode="cls")]},
    "new list": {"modules": [pooling(MODES[::-1]), NORMALIZE], "packages": NEW},
    "moved normalize": {
        "modules": [pooling(), NORMALIZE],
        "packages": {"Normalize": "sentence_transformers.sentence_transformer.modules.normalize."},
    },
    "dense": {"modules": [pooling(), dense(64, 24), NORMALIZE], "packages": NEW},
    "dense chain": {
        "modules": [
            pooling(["cls", "mean"]),
            NORMALIZE,
            dense(128, 20, bias=False, activation_function=IDENTITY, use_residual=True),
            ("Dropout", {"dropout": 0.5}),
            dense(20, 20, activation_function="torch.nn.modules.activation.GELU", use_residual=True),
            ("LayerNorm", {"dimension": 20}),
        ]
    },
    "token steps": {
        "modules": [dense(64, 64, **ON_TOKENS), ("Normalize", ON_TOKENS), pooling(), ("Normalize", ON_TOKENS)]
    },
    "short limit": {"modules": [pooling()], "files": {SETTINGS: {"max_seq_length": 7}}},
    "old settings name": {
        "base": "roberta",
        "modules": [pooling()],
        "files": {"sentence_roberta_config.json": {"max_seq_length": 9}},
    },
    "tokenizer limit": {"modules": [pooling()], "files": {TOKENIZER: {"model_max_length": 11}}},
    "cut left": {"files": {TOKENIZER: {"model_max_length": 6, "truncation_side": "left"}}},
    "stays uncased": {"modules": [pooling()], "files": {SETTINGS: {"do_lower_case": False}}},
    "cased": {"files": {TOKENIZER: {"do_lower_case": False}}},
    "lowercased": {
        "modules": [pooling()],
        "files": {SETTINGS: {"do_lower_case": True}, TOKENIZER: {"do_lower_case": False}},
    },
    "prefix space": {"base": "roberta", "files": {TOKENIZER: {"add_prefix_space": True}}},
    "prompt": {"modules": [pooling()], "files": {SAVED: PROMPTS}},
    "prompt not pooled": {"modules": [pooling(MODES, include_prompt=False)], "files": {SAVED: PROMPTS}},
    "truncate_dim": {"modules": [pooling(), NORMALIZE], "files": {SAVED: {"truncate_dim": 10}}},
    "causal language model": {"base": "decoders/llama"},
    "other decoder": {"base": "decoders/gpt2"},
    "bidirectional decoder": {"base": "decoders/llama", "files": {"config.json": {"is_causal": False}}},
    "last token": {
        "base": "decoders/qwen3-embedder",
        "modules": [pooling("lasttoken", embedding_dimension=32), NORMALIZE],
        "files": {SAVED: PROMPTS},
    },
    "old limit key": {"files": {TOKENIZER: {"max_len": 9}}},
    "template": with_template(),
    "template of parts": with_template(PARTS_TEMPLATE),
    "template cut left": with_template(truncation_side="left"),
    "template not saved": with_template(settings={}),
    "template variables": with_template(
        settings=MESSAGES | {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    ),
}

CROSS = {"model_type": "CrossEncoder"}


def logit_score(**tokens):
    return {
        "base": "decoders/llama",
        "modules": [("LogitScore", tokens)],
        "packages": {"LogitScore": "sentence_transformers.cross_encoder.modules.logit_score."},
        "files": {SETTINGS: {"transformer_task": "text-generation"}, SAVED: CROSS},
    }


RERANKERS = {
    "one label": {"base": "roberta"},
    "three labels": {},
    "oldest key": {"base": "roberta", "files": {"config.json": {"sbert_ce_default_activation_function": IDENTITY}}},
    "config key": {
        "files": {
            "config.json": {
                "sentence_transformers": {"activation_fn": SIGMOID},
                "sbert_ce_default_activation_function": IDENTITY,
            }
        }
    },
    "saved key": {
        "modules": [],
        "files": {
            "config.json": {"sentence_transformers": {"activation_fn": SIGMOID}},
            SETTINGS: {"transformer_task": "sequence-classification"},
            SAVED: {**CROSS, **PROMPTS, "activation_fn": "torch.nn.modules.activation.Tanh"},
        },
    },
    "scores from modules": {
        "modules": [pooling("cls"), dense(64, 1, activation_function=IDENTITY, module_output_name="scores")],
        "files": {SAVED: CROSS},
    },
    "decoder": {"base": "decoders/qwen3-classifier", "files": {"config.json": {"pad_token_id": 1}}},
    "template": {
        "base": "decoders/qwen3-classifier",
        "files": {"config.json": {"pad_token_id": 1}, TOKENIZER: {"chat_template": TEMPLATE}},
    },
    "no token types": {"files": {TOKENIZER: {"tokenizer_class": "DistilBertTokenizer"}}},
    "true less false": logit_score(true_token_id=9, false_token_id=4),
    "true alone": logit_score(true_token_id=0),
}

CLASSIFIERS = {
    "softmax": {},
    "one label": {"base": "roberta"},
    "multi label": {"files": {"config.json": {"problem_type": "multi_label_classification"}}},
    "template": RERANKERS["template"],
    "regression": {"files": {"config.json": {"problem_type": "regression"}}},
}

VIT = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "resample": 3}
PROCESSORS = {
    "defaults": {"preprocessor_config.json": {**VIT, "size": 32}},
    "nested": {"processor_config.json": {"image_processor": {**VIT, **IMAGENET}}},
    "deit": {"preprocessor_config.json": {"image_processor_type": "DeiTImageProcessor", "size": 48, "crop_size": 32}},
    "shorter edge": {
        "preprocessor_config.json": {
            **VIT,
            "size": 32,
            "default_to_square": False,
            "do_center_crop": True,
            "crop_size": 32,
        }
    },
    "crop": {
        "preprocessor_config.json": {
            **VIT,
            "size": {"shortest_edge": 37},
            "do_center_crop": True,
            "crop_size": VIT["size"],
            "do_normalize": False,
        }
    },
}

TOKENIZERS = {
    "vocab.txt": {},
    "keeps accents": {"files": {TOKENIZER: {"strip_accents": False}}},
    "added tokens": {"files": {"added_tokens.json": {"caf": 46}, "special_tokens_map.json": {"unk_token": "."}}},
    "listed tokens": {
        "files": {TOKENIZER: {"added_tokens_decoder": {"46": {"content": "at.", "normalized": False, "special": True}}}}
    },
    "mpnet": {"base": "mpnet"},
    "merges": {"base": "roberta"},
}


def update_json(path, values):
    """Add `values` to the object in a JSON file, which need not exist."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def weights(*shape):
    """Fixed values that look random, and owe nothing to a generator's version."""
    return (np.sin(np.arange(np.prod(shape)) ** 2.0 + 1).reshape(shape) / shape[-1] ** 0.5).astype(np.float32)


def make_folder(folder, base="bert", modules=None, files=None, packages=None):
    """A tiny checkpoint with a vocabulary, sentence-transformers `modules`, and settings added to `files`."""
    shutil.copytree(TINY / base, folder, ignore=shutil.ignore_patterns("expected.*"), dirs_exist_ok=True)
    if base.startswith("decoders/"):
        update_json(folder / TOKENIZER, {"tokenizer_class": "RobertaTokenizer"})
    if base.startswith(("roberta", "decoders/")):
        update_json(folder / "vocab.json", {token: index for index, token in enumerate(BPE_VOCAB)})
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
        update_json(folder / TOKENIZER, {"model_max_length": 38})
    elif not base.startswith("vit"):
        vocab = [*ROBERTA_SPECIALS, "[UNK]", *BERT_VOCAB[5:]] if base == "mpnet" else BERT_VOCAB
        (folder / "vocab.txt").write_text("\n".join([*vocab, ""]), "utf-8")
    if modules is not None:
        listed = []
        for index, (kind, config) in enumerate([("Transformer", None), *modules]):
            path = f"{index}_{kind}" if index else ""
            name = kind if "." in kind else (packages or {}).get(kind, OLD) + kind
            listed.append({"idx": index, "name": str(index), "path": path, "type": name})
            if config is not None:
                _write_module(folder / path, kind, config)
        (folder / "modules.json").write_text(json.dumps(listed))
    for name, values in (files or {}).items():
        update_json(folder / name, values)
    return folder


def _write_module(folder, kind, config):
    folder.mkdir()
    update_json(folder / "config.json", config)
    tensors = {}
    if kind == "LayerNorm":
        tensors = {"norm.weight": 1 + weights(config["dimension"]), "norm.bias": weights(config["dimension"])}
    elif kind == "Dense":
        rows, columns = config["out_features"], config["in_features"]
        tensors["linear.weight"] = weights(rows, columns)
        if config.get("bias", True):
            tensors["linear.bias"] = weights(rows)
        if config.get("use_residual") and rows != columns:
            tensors["residual.weight"] = weights(rows, columns)[::-1].copy()
    if tensors:
        save_file(tensors, folder / "model.safetensors")


def pixels(height, width, *channels):
    """Fine detail, which a resize without antialiasing would get wrong."""
    return (
        (np.arange(height * width * int(np.prod(channels))) ** 2 % 251)
        .astype(np.uint8)
        .reshape(height, width, *channels)
    )


def pictures():
    """Pillow images of several modes and sizes."""
    from PIL import Image

    palette = Image.fromarray(pixels(64, 64))  # at most other sizes, Pillow 12 and 13 round a few pixels apart
    palette.putpalette(pixels(16, 16, 3).tobytes())
    shapes = [(100, 75, 3), (32, 32, 3), (9, 20, 3), (64, 64), (45, 90, 4)]
    return [*(Image.fromarray(pixels(*shape)) for shape in shapes), palette]

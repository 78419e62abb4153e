"""Tiny checkpoints with each head for tokens, and inputs for them. `make_heads` gives the same to the peers."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets safetensors read bfloat16)
from safetensors.numpy import load_file, save_file

from tests.tasks import folders
from tests.tasks.folders import ON_TOKENS, PROMPTS, SAVED, SETTINGS, TOKENIZER, dense, pooling, update_json, weights
from tests.tasks.text import descriptions

ANSWERS = Path(__file__).with_name("heads.safetensors")

TEXTS = ["the Cat sat.", "cats sat 12 the  cat é a", "b 猫 the query: passage 1. a cat"]
QUESTIONS = [("the cat", TEXTS[1]), ("a", TEXTS[2]), ("cat sat", "the cat")]
MASKED = ["the {} sat.", "{} cat {}"]
LABELS = ["O", "B-A", "I-A", "I-B", "C"]
AGGREGATIONS = ["simple", "first", "max", "average"]
CLASSES = {"tag": "ForTokenClassification", "answer": "ForQuestionAnswering", "fill_mask": "ForMaskedLM"}

_ROBERTA = ("lm_head.dense", "lm_head.layer_norm", "lm_head.bias", "lm_head.decoder")
_BERT = tuple(f"cls.predictions.{name}" for name in ("transform.dense", "transform.LayerNorm", "bias", "decoder"))
# For each tiny checkpoint: its class, and the names in its masked-language head.
FAMILIES = {
    "bert": ("Bert", _BERT),
    "bert-awkward": ("Bert", _BERT),
    "roberta": ("Roberta", _ROBERTA),
    "xlm-roberta": ("XLMRoberta", _ROBERTA),
    "camembert": ("Camembert", _ROBERTA),
    "distilbert": ("DistilBert", ("vocab_transform", "vocab_layer_norm", "vocab_projector.bias", "vocab_projector")),
    "mpnet": ("MPNet", _ROBERTA),
    "modernbert": ("ModernBert", ("head.dense", "head.norm", "decoder.bias", "decoder")),
    "modernbert-biased": ("ModernBert", ("head.dense", "head.norm", "decoder.bias", "decoder")),
    "gte-awkward": ("Gte", ("lm_head.dense", "lm_head.norm", "lm_head.decoder.bias", "lm_head.decoder")),
    "nomic-bert": ("NomicBert", tuple(name.replace("LayerNorm", "layer_norm") for name in _BERT)),
}
READERS = [name for name, (kind, _) in FAMILIES.items() if kind not in ("Gte", "NomicBert")]  # those two have no class
FILLERS = {name: {"base": name} for name in FAMILIES} | {"untied": {"base": "distilbert", "tied": False}}

_SPARSE = "sentence_transformers.sparse_encoder.models."
_LOGITS = {"text": {"method": "forward", "method_output_name": "logits"}}
SPARSE = {
    **{name: {"base": name} for name in ("bert", "roberta", "modernbert")},
    "saved": {
        "modules": [("SpladePooling", {"pooling_strategy": "max", "embedding_dimension": None})],
        "packages": {"SpladePooling": _SPARSE},
        "files": {
            SAVED: PROMPTS | {"model_type": "SparseEncoder"},
            SETTINGS: {
                "transformer_task": "fill-mask",
                "modality_config": _LOGITS,
                "module_output_name": "token_embeddings",
            },
        },
    },
    "older, summed": {
        "modules": [("SpladePooling", {"pooling_strategy": "sum", "activation_function": "log1p_relu"})],
        "packages": {"SpladePooling": _SPARSE},
        "files": {SAVED: {"model_type": "SparseEncoder"}, SETTINGS: {"max_seq_length": 9}},
        "transformer": f"{_SPARSE}MLMTransformer",
    },
}
TOKEN_EMBEDDERS = {
    **{name: folders.EMBEDDERS[name] for name in ("plain", "dense", "token steps", "prompt not pooled", "template")},
    "narrowed": {"modules": [dense(64, 8, **ON_TOKENS), pooling(embedding_dimension=8)]},
    "narrowed after pooling": {"modules": [pooling(), dense(64, 8, **ON_TOKENS)]},
}


def make_folder(folder, task, base="bert", tied=True, transformer=None, **recipe):
    """A tiny checkpoint whose own head is replaced by the one for `task`."""
    folders.make_folder(folder, base, **recipe)
    kind, names = FAMILIES[base]
    update_json(folder / "config.json", {"architectures": [kind + CLASSES[task]], "tie_word_embeddings": tied})
    labels = dict(enumerate(LABELS if task == "tag" else LABELS[:2]))
    update_json(folder / "config.json", {"id2label": labels, "label2id": {name: key for key, name in labels.items()}})
    if kind in ("XLMRoberta", "Camembert"):
        update_json(folder / "tokenizer.json", descriptions.unigram())
    elif kind in ("ModernBert", "Gte", "NomicBert"):
        update_json(
            folder / "tokenizer.json",
            descriptions.word_pieces(decoder={"type": "WordPiece", "prefix": "##", "cleanup": True}),
        )
        update_json(
            folder / TOKENIZER,
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "mask_token": "[MASK]",
                "pad_token": "[PAD]",
                "unk_token": "[UNK]",
            },
        )
    if transformer:
        first, *others = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([first | {"type": transformer}, *others]))
    stored = load_file(folder / "model.safetensors")
    old_heads = ("cls.", "lm_head.", "classifier.", "pre_classifier.")
    tensors = {name: stored[name] for name in stored if not name.startswith(old_heads) and ".pooler." not in name}
    vocabulary, width = next(tensors[name].shape for name in tensors if "word_emb" in name or "tok_emb" in name)
    if task != "fill_mask":
        name = "classifier" if task == "tag" or kind == "ModernBert" else "qa_outputs"
        tensors |= {f"{name}.weight": 3 * weights(len(labels), width), f"{name}.bias": weights(len(labels)) / 4}
    else:
        layer, norm, bias, decoder = names
        tensors[bias] = 4 * weights(vocabulary)
        if kind != "ModernBert":  # whose heads all begin alike
            tensors |= {f"{layer}.weight": 2 * weights(width, width), f"{layer}.bias": weights(width)}
            tensors |= {f"{norm}.weight": 1 + weights(width), f"{norm}.bias": weights(width)}
        if not tied:
            tensors[f"{decoder}.weight"] = weights(vocabulary, width)
    save_file(tensors, folder / "model.safetensors")
    return folder


def masked(base):
    """`MASKED`, with the family's mask token."""
    return [
        text.replace("{}", "[MASK]" if FAMILIES[base][0].endswith(("Bert", "Gte")) else "<mask>") for text in MASKED
    ]

"""Qwen3-Reranker's files, which hold a prompt for a query and a document, and the LM head's rows for "yes" and "no".

Such a file reads as a cross-encoder with one label, whose logit is that of "yes" less that of "no".
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf.blocks import QUANTIZED_TYPES
from warpnet.checkpoint.gguf.container import Stored
from warpnet.errors import CheckpointError

POOLING_TYPE = 4
_HEAD, _PROMPT = "cls.output.weight", "tokenizer.chat_template.rerank"
_ONLY_PAIRS = (
    "{% if messages[-1].role != 'document' %}{{ raise_exception('it takes a query and a document') }}{% endif %}"
)
_PLACES = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
_LOGITS = {"method": "forward", "method_output_name": "logits"}


def files(metadata: Config, own: Config, config: dict[str, Any]) -> dict[str, Any]:
    """The files that differ from a language model's, whose config.json is `config`."""
    if config["model_type"] != "qwen3" or own.texts("classifier.output_labels") != ["yes", "no"]:
        raise own.unsupported("pooling_type", "load any reranker but Qwen3's from its original checkpoint")
    pieces = re.split(r"(\{query\}|\{document\})", metadata.text(_PROMPT))
    if not _PLACES.keys() <= set(pieces):
        raise metadata.invalid(_PROMPT, "a text that holds {query} and {document}")
    shown = (_PLACES.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)
    return {
        "config.json": config | {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1},
        "tokenizer_config.json": {"chat_template": _ONLY_PAIRS + "".join(f"{{{{ {piece} }}}}" for piece in shown)},
        "modules.json": [{"type": "sentence_transformers.Transformer"}],
        "sentence_bert_config.json": {
            "transformer_task": "sequence-classification",
            "modality_config": {"message": _LOGITS | {"format": "flat"}},
            "module_output_name": "scores",
        },
    }


def with_one_label(source: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors, with the difference of the head's two rows in their place."""
    others = dict(tensors)
    if (head := others.pop(_HEAD, None)) is None or head.shape[:-1] != (2,):
        raise CheckpointError(f"{source} is a reranker, but has no tensor {_HEAD!r} of two rows; convert it again")
    kind = QUANTIZED_TYPES.get(head.type)
    yes, no = kind.format.values(kind.read(head.data)) if kind else head.data.astype(np.float32)  # type: ignore[arg-type]
    return others | {"score.weight": Stored("F32", (1, len(yes)), (yes - no)[None])}

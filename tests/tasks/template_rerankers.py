"""Language models that rerank by answering yes or no within a chat template, laid out as Qwen3-Reranker is.

To store sentence-transformers' scores, run this with it installed: `python -m tests.tasks.template_rerankers`.
"""

import json
import tempfile
from pathlib import Path

from tests.tasks import folders

SCORES = Path(__file__).with_suffix(".json")
QUERY, DOCUMENTS = "the cat", ["sat", "a cat sat.", folders.LONG]
TEMPLATE = (
    "{% for role in ['system', 'query', 'document'] %}"
    "{{ role[0] }}:{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first | default('do') }}"
    "{% endfor %}{{ eos_token }}a:"
)
YES, NO = 46, 47
_LOGITS = {"method": "forward", "method_output_name": "logits"}
_MODULE = folders.logit_score(true_token_id=YES, false_token_id=NO)
_MODULE["files"] = {
    folders.SETTINGS: {
        "transformer_task": "text-generation",
        "modality_config": {"text": _LOGITS, "message": _LOGITS | {"format": "flat"}},
        "module_output_name": "causal_logits",
    },
    folders.SAVED: folders.CROSS | folders.PROMPTS | {"activation_fn": folders.IDENTITY},
}
RECIPES = {
    "template alone": {"base": "decoders/qwen3"},
    "module and instruction": _MODULE | {"base": "decoders/qwen3"},
    "scaled logits": {"base": "decoders/granite-awkward"},
}


def make_folder(folder, name, template=TEMPLATE):
    folders.make_folder(folder, **RECIPES[name])
    vocab = {token: index for index, token in enumerate(folders.BPE_VOCAB[:YES])} | {"yes": YES, "no": NO}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocab, "merges": folders.MERGES[:5]}
    description = {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level}
    folders.update_json(folder / "tokenizer.json", description | {"model": model})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"}
    folders.update_json(folder / folders.TOKENIZER, settings | {"chat_template": template})
    return folder


if __name__ == "__main__":
    from sentence_transformers import CrossEncoder

    scores = {}
    for name in RECIPES:
        with tempfile.TemporaryDirectory() as path:
            model = CrossEncoder(str(make_folder(Path(path), name)), device="cpu", model_kwargs={"dtype": "float32"})
            scores[name] = model.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1).tolist()
    SCORES.write_text(json.dumps(scores) + "\n")

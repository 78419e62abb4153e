"""Qwen3-Reranker's GGUF form gives the scores of the language model that it was made from."""

import gguf
import numpy as np
import pytest

import warpnet as wn
from tests.foreign.gguf_files import FOLDER, altered

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

Type = gguf.GGMLQuantizationType
PROMPT = '{{ "a\\" {% {query}\n{document}!\n'
TOKENS = [*'{}%"\\!abcdĠĊ', "yes", "no"]
YES, NO = len(TOKENS) - 2, len(TOKENS) - 1
TOKENIZER = {"model": "gpt2", "pre": "qwen2", "tokens": [*TOKENS, "ab"], "merges": ["a b"]}
TEXT = {f"tokenizer.ggml.{key}": value for key, value in TOKENIZER.items()}
RANKING = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}


def reranker(folder, metadata=None, kind=Type.F32, rows=(YES, NO)):
    head = next(tensor for tensor in gguf.GGUFReader(FOLDER / "qwen3.gguf").tensors if tensor.name == "output.weight")
    kept = gguf.quantize(gguf.dequantize(head.data, head.tensor_type)[list(rows)], kind)
    metadata = TEXT | RANKING | {"tokenizer.chat_template.rerank": PROMPT} | (metadata or {})
    return altered("qwen3", folder, metadata, {"output.weight": None, "cls.output.weight": (kept, kind)})


@pytest.mark.parametrize(("kind", "tolerance"), [(Type.F32, 1e-5), (Type.Q8_0, 1e-2)])
def test_a_score_is_the_chance_of_yes_against_no(kind, tolerance, device, tmp_path_factory):
    original = wn.load(altered("qwen3", tmp_path_factory.mktemp("original"), TEXT), device, "float32")
    model, documents = (
        wn.load(reranker(tmp_path_factory.mktemp("reranker"), kind=kind), device, "float32"),
        ["c", "d ab"],
    )
    prompts = (PROMPT.replace("{query}", "b a").replace("{document}", document) for document in documents)
    logits = np.array([original.forward(prompt).numpy()[-1] for prompt in prompts])
    wanted = 1 / (1 + np.exp(logits[:, NO] - logits[:, YES]))
    np.testing.assert_allclose(model.rerank("b a", documents), wanted, atol=tolerance)
    with pytest.raises(wn.InputError, match="takes a query and a document"):
        model.embed("a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"qwen3.classifier.output_labels": ["no", "yes"]}}, "any reranker but Qwen3's"),
        ({"metadata": {"tokenizer.chat_template.rerank": "{query}"}}, "holds {query} and {document}"),
        ({"rows": [YES]}, "of two rows"),
    ],
)
def test_another_kind_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(reranker(tmp_path, **changes), "cpu")

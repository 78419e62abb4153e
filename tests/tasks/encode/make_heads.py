"""Stores what transformers and sentence-transformers give for the folders in `heads.py`, and tokenizers' offsets.

Run it with both installed: `python -m tests.tasks.encode.make_heads`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers
from safetensors.numpy import save_file

from tests.tasks import folders
from tests.tasks.encode import heads
from tests.tasks.text import descriptions, located

FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}


def as_bytes(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def trimmed(text, start, end):
    piece = text[start:end]
    return [end - len(piece.lstrip()), start + len(piece.rstrip())]


def tag(folder, base):
    """WarpNet leaves white space out of a span, and with it the letter that transformers gives a lone "▁"."""
    pipeline = transformers.pipeline("token-classification", str(folder), device="cpu", dtype="float32")
    model = type(pipeline.tokenizer.backend_tokenizer.model).__name__

    def entities(text, strategy):
        for entity in pipeline(text, aggregation_strategy=strategy):
            if entity["word"].strip():
                end = entity["end"] - (model == "Unigram" and entity["word"].endswith(" "))
                yield [entity["entity_group"], *trimmed(text, entity["start"], end), float(entity["score"])]

    strategies = heads.AGGREGATIONS if model == "WordPiece" else ["simple"]  # for the others it only guesses at words
    return as_bytes({strategy: [list(entities(text, strategy)) for text in heads.TEXTS] for strategy in strategies})


def answer(folder, base):
    """transformers 5 has no such pipeline, so this tries every span by the rule of version 4."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, dtype="float32")
    found = []
    for question, context in heads.QUESTIONS:
        tokens = tokenizer(question, context, return_tensors="pt")
        output, names = model(**tokens), tokens.tokens()
        rows = [0] + [place for place, part in enumerate(tokens.sequence_ids()) if part == 1]
        first, last = (dict(zip(rows, x[0, rows].softmax(0).tolist(), strict=True)) for x in output.to_tuple()[:2])
        spans = [
            (a, b) for a in rows[1:] for b in rows[1:] if a <= b < a + 15 and "".join(names[a : b + 1]).strip("Ġ▁")
        ]
        a, b = max(spans, key=lambda span: first[span[0]] * last[span[1]])
        start, end = (tokens.word_to_chars(tokens.token_to_word(place), sequence_index=1) for place in (a, b))
        found.append([*trimmed(context, start.start, end.end), first[a] * last[b]])
    return as_bytes(found)


def fill_mask(folder, base):
    pipeline = transformers.pipeline("fill-mask", str(folder), device="cpu", dtype="float32", top_k=4)
    one, several = map(pipeline, heads.masked(base))
    return as_bytes([[[item["token"], item["token_str"], item["score"]] for item in mask] for mask in (one, *several)])


def embed_sparse(folder):
    return sentence_transformers.SparseEncoder(str(folder), **FLOAT32).encode(heads.TEXTS).to_dense().numpy()


def embed_tokens(folder):
    model = sentence_transformers.SentenceTransformer(str(folder), **FLOAT32)
    return torch.cat([model.encode(text, output_value="token_embeddings") for text in heads.TEXTS[:2]]).numpy()


def offsets(folder):
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(located.TEXTS, add_special_tokens=False)
    return as_bytes([[row.ids, row.offsets] for row in encoded.encodings])


if __name__ == "__main__":
    answers = {}
    with tempfile.TemporaryDirectory() as root, torch.no_grad():

        def fresh():
            return Path(tempfile.mkdtemp(dir=root))

        for task, bases in (tag, heads.FAMILIES), (answer, heads.READERS):
            for base in bases:
                answers[f"{task.__name__}/{base}"] = task(heads.make_folder(fresh(), task.__name__, base), base)
        for name, recipe in heads.FILLERS.items():
            answers[f"fill_mask/{name}"] = fill_mask(heads.make_folder(fresh(), "fill_mask", **recipe), recipe["base"])
        for name, recipe in heads.SPARSE.items():
            answers[f"embed_sparse/{name}"] = embed_sparse(heads.make_folder(fresh(), "fill_mask", **recipe))
        for name, recipe in heads.TOKEN_EMBEDDERS.items():
            answers[f"embed_tokens/{name}"] = embed_tokens(folders.make_folder(fresh(), **recipe))
        for name, files in located.FOLDERS.items():
            answers[f"offsets/{name}"] = offsets(descriptions.write(fresh(), files))
    versions = {library.__name__: library.__version__ for library in (sentence_transformers, transformers)}
    save_file({name: np.ascontiguousarray(array) for name, array in answers.items()}, heads.ANSWERS, metadata=versions)

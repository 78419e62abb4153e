"""Stores what sentence-transformers and transformers give for the folders in `folders.py`.

Run it with both installed: `python -m tests.tasks.make_answers`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
import transformers
from safetensors.numpy import save_file

from tests.tasks import folders
from tests.tasks.text import descriptions

FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}


def embed(folder):
    return sentence_transformers.SentenceTransformer(folder, **FLOAT32).encode(folders.TEXTS)


def rerank(folder):
    return sentence_transformers.CrossEncoder(folder, **FLOAT32).predict(folders.PAIRS)


def classify(folder):
    pipeline = transformers.pipeline("text-classification", folder, device="cpu", dtype="float32", top_k=None)
    inputs = folders.TEXTS + [{"text": first, "text_pair": second} for first, second in folders.PAIRS if second]
    limit = min(pipeline.tokenizer.model_max_length, 40)
    results = [
        {item["label"]: item["score"] for item in row} for row in pipeline(inputs, truncation=True, max_length=limit)
    ]
    return np.array([[row[label] for label in pipeline.model.config.id2label.values()] for row in results], np.float32)


def image_logits(folder):
    model = transformers.ViTForImageClassification.from_pretrained(folder, dtype="float32")
    is_deit = any("DeiT" in path.read_text() for path in Path(folder).glob("*processor_config.json"))
    kind = transformers.DeiTImageProcessorPil if is_deit else transformers.ViTImageProcessorPil
    processor = kind.from_pretrained(folder)
    batch = processor([picture.convert("RGB") for picture in folders.pictures()], return_tensors="pt")
    return model(**batch).logits.detach().numpy()


def tokenize(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = tokenizer(folders.TEXTS).input_ids + tokenizer(folders.PAIRS[:2]).input_ids
    return np.concatenate(rows).astype(np.int16)


def tokenizer_class(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, pair = tokenizer(descriptions.TEXTS).input_ids, tokenizer(*descriptions.PAIR)
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    found = {"ids": ids, "pair": pair.input_ids, "types": pair.get("token_type_ids"), "texts": texts}
    return np.frombuffer(json.dumps(found | {"special": tokenizer.special_tokens_map}).encode(), np.uint8)


if __name__ == "__main__":
    processors = {name: {"base": "vit", "files": files} for name, files in folders.PROCESSORS.items()}
    answers = {}
    for task, recipes in (
        (embed, folders.EMBEDDERS),
        (rerank, folders.RERANKERS),
        (classify, folders.CLASSIFIERS),
        (image_logits, processors),
        (tokenize, folders.TOKENIZERS),
    ):
        for name, recipe in recipes.items():
            with tempfile.TemporaryDirectory() as folder:
                folders.make_folder(Path(folder), **recipe)
                answers[f"{task.__name__}/{name}"] = np.ascontiguousarray(task(folder))
    for name, files in descriptions.FOLDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            answers[f"classes/{name}"] = tokenizer_class(descriptions.write(Path(folder), files))
    versions = {library.__name__: library.__version__ for library in (sentence_transformers, transformers)}
    save_file(answers, folders.ANSWERS, metadata=versions)

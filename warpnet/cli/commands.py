"""`warpnet embed`, `rerank` and `classify`."""

import argparse
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import warpnet as wn
from warpnet.cli.inputs import Record, warn_of_file_names
from warpnet.cli.job import CPU_CHUNK, GPU_CHUNK, Job, source_of
from warpnet.cli.outputs import NpyWriter, json_line, open_outputs, vector_line
from warpnet.core.backend import is_cpu

TEXT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE_CLASSIFIER = "google/vit-base-patch16-224"
_IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def embed(options: argparse.Namespace) -> None:
    """Writes one vector for each input, in input order."""
    if options.sparse or options.tokens:
        _embed_each_token(options)
        return
    check_outputs(options, output=(".npy", ".jsonl"), rows=(".jsonl",))
    settings = method_settings(options, "normalize", "prompt", "prompt_name", "dimensions")
    job = Job(source_of(options), options.progress)
    names = [options.output, options.rows] if options.rows else [options.output]
    with open_outputs(*names) as files:
        output = files[0]
        rows = files[1] if options.rows else None
        model, size = load_for_job(options.model, options)
        width = model.embed([], **settings).shape[1]
        matrix = NpyWriter(output, width) if _suffix(options.output) == ".npy" else None
        for chunk, vectors in job.run(size, lambda c: model.embed([r.text for r in c], **settings)):
            if matrix:
                matrix.append(vectors)
            else:
                output.writelines(map(vector_line, (record.fields() for record in chunk), vectors))
            if rows:
                rows.writelines(json_line(record.fields()) for record in chunk)
            output.flush()


def _embed_each_token(options: argparse.Namespace) -> None:
    """Writes sparse vectors, or each token's dense one."""
    flag = "--sparse" if options.sparse else "--tokens"
    for name in ("normalize", "dimensions", "rows"):
        if getattr(options, name) is not None:
            options.parser.error(f"--{name} applies to dense vectors of whole texts, so it cannot go with {flag}")
    check_outputs(options, output=(".jsonl",))
    settings = method_settings(options, "prompt", "prompt_name")
    job = Job(source_of(options), options.progress)
    with open_outputs(options.output) as (output,):
        model, size = load_for_job(options.model, options)
        method = model.embed_sparse if options.sparse else model.embed_tokens
        size = size if options.sparse else CPU_CHUNK  # a text's vectors can take megabytes
        for chunk, results in job.run(size, lambda c: method([r.text for r in c], **settings)):
            for record, result in zip(chunk, results, strict=True):
                output.write((_sparse_line if options.sparse else vector_line)(record.fields(), result))
            output.flush()


def _sparse_line(fields: dict[str, Any], vector: dict[int, float]) -> bytes:
    return json_line(fields | {"indices": list(vector), "values": list(map(short_float, vector.values()))})


def rerank(options: argparse.Namespace) -> None:
    """Writes each document's score, best first or in input order."""
    check_outputs(options, output=(".jsonl",))
    job = Job(source_of(options), options.progress)
    warn_of_file_names([options.query], "the query comes first, and --input FILE reads the documents")
    with open_outputs(options.output) as (output,):
        model, size = load_for_job(options.model, options)
        if len(model.labels) > 1:
            raise wn.UnsupportedError(
                f"{model.name} gives {len(model.labels)} scores for a pair, and ranking needs one; "
                "choose a reranker, or use 'warpnet classify --pair-column'"
            )
        settings = method_settings(options, "raw")
        chunks = job.run(size, lambda c: model.rerank(options.query, [r.text for r in c], **settings))
        lines = (
            (float(score), json_line({"score": short_float(score), **record.fields()}))
            for chunk, scores in chunks
            for record, score in zip(chunk, scores, strict=True)
        )
        output.writelines((line for _, line in lines) if options.keep_order else _best_first(lines, options.top_k))


def classify(options: argparse.Namespace) -> None:
    """Writes each input's likeliest labels, in input order."""
    check_outputs(options, output=(".jsonl",))
    job = Job(source_of(options), options.progress)
    is_image = job.first is not None and _suffix(job.first.text) in _IMAGE_SUFFIXES
    with open_outputs(options.output) as (output,):
        model, size = load_for_job(options.model or (IMAGE_CLASSIFIER if is_image else TEXT_CLASSIFIER), options)

        def label(chunk: list[Record]) -> Any:
            inputs = [record.text if record.pair is None else (record.text, record.pair) for record in chunk]
            return model.classify(inputs, **method_settings(options, "top_k"))

        for chunk, results in job.run(size, label):
            for record, result in zip(chunk, results, strict=True):
                scores = {name: short_float(score) for name, score in result.items()}
                output.write(json_line({**record.fields(), "label": next(iter(scores)), "scores": scores}))
            output.flush()


def load_for_job(name: str, options: argparse.Namespace) -> tuple[wn.Model, int]:
    """The model, and how many inputs to give it at a time."""
    model = wn.load(name, options.device, options.dtype, options.quantize, options.revision, adapter=options.adapter)
    if not model.takes_images:
        warn_of_file_names(options.texts, "to read a file, use --input FILE")
    return model, CPU_CHUNK if is_cpu(model.device) else GPU_CHUNK


def method_settings(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The named options as keyword arguments of a model's method. The job has a progress bar of its own."""
    return {"progress": False, **{name: getattr(options, name) for name in ("max_length", *names)}}


def _best_first(lines: Iterable[tuple[float, bytes]], limit: int | None) -> Iterator[bytes]:
    """Sorts by falling score, ties in input order. SQLite's unnamed database does it on disk in bounded memory."""
    import sqlite3

    try:
        with closing(sqlite3.connect("")) as store:
            store.execute("CREATE TABLE scored (score REAL, line BLOB)")
            store.executemany("INSERT INTO scored VALUES (?, ?)", lines)
            for (line,) in store.execute("SELECT line FROM scored ORDER BY score DESC, rowid LIMIT ?", [limit or -1]):
                yield line
    except sqlite3.OperationalError as error:
        message = f"cannot sort in the temporary folder ({error}); set TMPDIR to one with room, or pass --keep-order"
        raise wn.WarpNetError(message) from None


def short_float(number: float) -> float:
    """The shortest decimal that is the same float32."""
    return float(str(np.float32(number)))


def _suffix(name: str | None) -> str:
    return Path(name or "").suffix.lower()


def check_outputs(options: argparse.Namespace, **suffixes: tuple[str, ...]) -> None:
    """Refuses an output option that has the wrong extension, or names the input or the other output."""
    taken = {os.path.realpath(options.input): "input"} if options.input else {}
    for option, allowed in suffixes.items():
        name = getattr(options, option)
        if name is None or (option, name) == ("output", "-"):
            continue
        if _suffix(name) not in allowed:
            options.parser.error(f"--{option} must end in {' or '.join(allowed)}, got {name!r}")
        if (other := taken.setdefault(os.path.realpath(name), option)) != option:
            options.parser.error(f"--{option} would overwrite --{other}, {name}; choose another name")

"""`warpnet tag`, `answer` and `fill-mask`."""

import argparse
from collections.abc import Callable
from typing import Any

import warpnet as wn
from warpnet.cli.columns import TEXT_NAMES
from warpnet.cli.commands import check_outputs, load_for_job, method_settings, short_float
from warpnet.cli.inputs import Record, warn_of_file_names
from warpnet.cli.job import Job, source_of
from warpnet.cli.outputs import json_line, open_outputs

TAGGER = "dslim/bert-base-NER"
READER = "distilbert/distilbert-base-cased-distilled-squad"
FILLER = "distilbert/distilbert-base-uncased"


def tag(options: argparse.Namespace) -> None:
    """Writes each text's entities, in input order."""

    def work(model: wn.Model, chunk: list[Record]) -> list[dict[str, Any]]:
        found = model.tag([record.text for record in chunk], **method_settings(options, "aggregation"))
        return [{"entities": list(map(_with_short_score, entities))} for entities in found]

    _write(options, work)


def answer(options: argparse.Namespace) -> None:
    """Writes the answer that each context holds, in input order."""
    if options.pair_column is None:
        if not options.texts:
            options.parser.error("no question: type it before the contexts, or name its column with --question-column")
        question, *options.texts = options.texts
        warn_of_file_names([question], "the question comes first, and --input FILE reads the contexts")
    elif options.texts:
        options.parser.error("--question-column reads a file, so it cannot go with a question typed here")

    def work(model: wn.Model, chunk: list[Record]) -> list[dict[str, Any]]:
        asked = question if options.pair_column is None else [record.pair for record in chunk]
        contexts = [record.text for record in chunk]
        found = model.answer(asked, contexts, **method_settings(options, "max_answer_tokens"))
        return list(map(_with_short_score, found))

    _write(options, work, ("context", *TEXT_NAMES))


def fill_mask(options: argparse.Namespace) -> None:
    """Writes the likeliest tokens for each text's masks, in input order."""

    def work(model: wn.Model, chunk: list[Record]) -> list[dict[str, Any]]:
        found = model.fill_mask([record.text for record in chunk], **method_settings(options, "top_k"))
        listed = (masks if isinstance(masks, list) else [masks] for masks in found)
        return [{"masks": [{token: short_float(mask[token]) for token in mask} for mask in masks]} for masks in listed]

    _write(options, work)


def _write(
    options: argparse.Namespace,
    work: Callable[[wn.Model, list[Record]], list[dict[str, Any]]],
    columns: tuple[str, ...] = TEXT_NAMES,
) -> None:
    """Writes a line for each input, with the fields that `work` gives it."""
    check_outputs(options, output=(".jsonl",))
    job = Job(source_of(options, columns), options.progress)
    with open_outputs(options.output) as (output,):
        model, size = load_for_job(options.model, options)
        for chunk, results in job.run(size, lambda chunk: work(model, chunk)):
            output.writelines(json_line(record.fields() | row) for record, row in zip(chunk, results, strict=True))
            output.flush()


def _with_short_score(span: dict[str, Any]) -> dict[str, Any]:
    return span | {"score": short_float(span["score"])}

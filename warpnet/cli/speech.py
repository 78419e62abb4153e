"""`warpnet transcribe`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO

import warpnet as wn
from warpnet.cli.console import printable
from warpnet.cli.outputs import json_line, open_outputs

MODEL = "openai/whisper-small"
FORMATS = ("txt", "srt", "vtt", "jsonl")
_PASSED_ON = ("language", "translate", "prompt", "temperature", "sequential", "progress")


def transcribe(options: argparse.Namespace) -> None:
    """Writes each file's words, in input order."""
    from warpnet.tasks.media.audio import Audio

    names, form = options.texts, _format(options)
    with ExitStack() as stack, _naming(names), open_outputs(options.output) as (output,):
        sources = [_seekable(name, stack) for name in names]
        for index, source in enumerate(sources):  # a bad file is refused before the model is downloaded
            Audio(source, index)
        loading = {"revision": options.revision, "adapter": options.adapter, "max_memory": options.max_memory}
        model = wn.load(options.model, options.device, options.dtype, options.quantize, **loading)
        settings = {name: getattr(options, name) for name in _PASSED_ON}
        results = model.transcribe(sources, timestamps=options.timestamps or form != "txt", **settings)
        for name, result in zip(names, results, strict=True):
            output.write(_written(name, result, form, options.timestamps))


def _format(options: argparse.Namespace) -> str:
    """The output's format, once the output is known to suit the inputs."""
    suffix = "txt" if options.output == "-" else Path(options.output).suffix.lower()[1:]
    if (form := options.format or suffix) not in FORMATS:
        options.parser.error(f"--output must end in .{' or .'.join(FORMATS)}, got {options.output!r}")
    if form in ("srt", "vtt") and len(options.texts) > 1:
        options.parser.error(f"{form} subtitles are for one recording; run once for each file, or write jsonl")
    if options.output != "-" and os.path.realpath(options.output) in map(os.path.realpath, options.texts):
        options.parser.error(f"--output would overwrite the input {options.output}; choose another name")
    return form


def _seekable(name: str, stack: ExitStack) -> str | IO[bytes]:
    """The name of a file, or a copy of a pipe, since some formats are read from their end."""
    if name != "-" and not Path(name).is_fifo():
        return name
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as pipe:
        shutil.copyfileobj(pipe, copy)
    return copy


@contextmanager
def _naming(names: list[str]) -> Iterator[None]:
    """An error about one input gives its name as it was typed, and not its index."""
    try:
        yield
    except wn.WarpNetError as error:
        if not (hasattr(error, "index") and hasattr(error, "reason")):
            raise
        name = names[error.index]
        reason = error.reason.removeprefix(f"({name}) ")
        raise wn.WarpNetError(f"{'standard input' if name == '-' else name} {reason}") from None


def _written(name: str, result: wn.Transcription, form: str, timestamps: bool) -> bytes:
    from warpnet.tasks.transcription import span

    if form == "jsonl":
        fields = {"file": name, "language": result.language, "duration": round(result.duration, 3), "text": result.text}
        return json_line(fields | {"segments": [segment._asdict() for segment in result.segments]})
    if form != "txt":
        return (result.to_srt() if form == "srt" else result.to_vtt()).encode()
    lines = [f"[{span(segment)}] {segment.text}" for segment in result.segments] if timestamps else [result.text]
    return "".join(f"{printable(' '.join(line.splitlines()))}\n" for line in lines).encode()

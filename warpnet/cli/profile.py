"""`warpnet profile`."""

import argparse
import sys
from pathlib import Path

import warpnet as wn
from warpnet.cli.inputs import warn_of_file_names
from warpnet.cli.outputs import open_outputs
from warpnet.core.dtypes import Array


def run(options: argparse.Namespace) -> None:
    """Profiles one call of the model's own task, prints the table and writes the files."""
    from warpnet.profiler import FORMATS, trial

    suffixes = {name: Path(name).suffix.lower() for name in options.output}
    for name, suffix in suffixes.items():
        if suffix not in FORMATS:
            options.parser.error(f"--output must end in {' or '.join(FORMATS)}, got {name!r}")
    if options.texts and (options.batch or options.length):
        options.parser.error("--batch and --length size made-up inputs, so they cannot go with inputs typed here")
    with open_outputs(*suffixes) as files:
        model = wn.load(
            options.model, options.device, options.dtype, options.quantize, options.revision, adapter=options.adapter
        )
        if not (model.takes_images or model.can_transcribe):
            warn_of_file_names(options.texts, "type the text itself")
        inputs = options.texts or _made_up(model, options.batch or 1, options.length)
        report = trial.profile_task(model, inputs, model.name)
        for file, suffix in zip(files, suffixes.values(), strict=True):
            file.write(FORMATS[suffix](report).encode())
    sys.stdout.buffer.write(f"{report}\n".encode())


def _made_up(model: wn.Model, count: int, length: int | None) -> Array:
    from warpnet.profiler import trial

    most = trial.longest_input(model)
    if (model.takes_images or model.can_transcribe) and length:
        taken = "images" if model.takes_images else "audio"
        raise wn.InputError(f"--length applies to texts, and {model.name} takes {taken}")
    if length and length > most:
        raise wn.InputError(f"--length is {length:,}, but {model.name} has room for {most:,} tokens; lower it")
    try:
        return trial.made_up_inputs(model, count, length or trial.usual_length(model), seed=0)
    except (MemoryError, ValueError):
        raise wn.OutOfMemoryError(f"there is no room for {count:,} inputs; lower --batch") from None

"""`warpnet profile`."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import warpnet as wn
from warpnet.cli.outputs import open_output

_LENGTH = 128
_NEW_TOKENS = 2  # the prompt's step gives one, and a decode step the other
_IDS = 2, 32  # in every vocabulary, and past the usual padding ids
_IMAGE = 224, 224, 3


def run(options: argparse.Namespace) -> None:
    """Profiles one call of the model's own task, prints the table and writes the files."""
    from warpnet.profiler import FORMATS

    suffixes = [Path(name).suffix.lower() for name in options.output]
    for name, suffix in zip(options.output, suffixes, strict=True):
        if suffix not in FORMATS:
            options.parser.error(f"--output must end in {' or '.join(FORMATS)}, got {name!r}")
    if options.texts and (options.batch or options.length):
        options.parser.error("--batch and --length size made-up inputs, so they cannot go with inputs typed here")
    with ExitStack() as stack:
        files = [stack.enter_context(open_output(name)) for name in options.output]
        model = wn.load(options.model, options.device, options.dtype, options.quantize, options.revision)
        inputs = options.texts or _made_up(model, options.batch or 1, options.length)
        with wn.profile(model.name) as report:
            if model.can_generate:
                model.generate_batch(inputs, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
            else:
                (model.logits if model.labels else model.embed)(inputs, progress=False)
        for file, suffix in zip(files, suffixes, strict=True):
            file.write(FORMATS[suffix](report).encode())
    sys.stdout.buffer.write(f"{report}\n".encode())


def _made_up(model: wn.Model, count: int, length: int | None) -> Any:
    random = np.random.default_rng(0)
    most = model.context_length - _NEW_TOKENS * model.can_generate
    if model.takes_images and length:
        raise wn.InputError(f"--length applies to texts, and {model.name} takes images")
    if length and length > most:
        raise wn.InputError(f"--length is {length:,}, but {model.name} has room for {most:,} tokens; lower it")
    try:
        if model.takes_images:
            return random.integers(256, size=(count, *_IMAGE), dtype=np.uint8)
        return random.integers(*_IDS, size=(count, length or min(_LENGTH, most)))
    except (MemoryError, ValueError):
        raise wn.OutOfMemoryError(f"there is no room for {count:,} inputs; lower --batch") from None

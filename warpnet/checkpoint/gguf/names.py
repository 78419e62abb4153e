"""Which of a repository's GGUF files `owner/repo:TYPE` means."""

import re
from collections.abc import Collection

from warpnet.checkpoint.gguf.blocks import READABLE
from warpnet.checkpoint.gguf.container import PART, part_names
from warpnet.errors import InputError, MissingFileError, UnsupportedError

_UNREADABLE = re.compile(r"(UD-)?([IT]Q\d|Q[123]_|NVFP4|FP?8)\w*", re.IGNORECASE)
_SPELLINGS = {"F16": "FP?16", "FP16": "FP?16", "F32": "FP?32", "FP32": "FP?32"}


def check_type(repository: str, choice: str) -> None:
    """Refuse a type by its name, which saves downloading weights that could not be used."""
    if _UNREADABLE.fullmatch(choice):
        raise UnsupportedError(f"{repository}:{choice} has weights in {choice}, but {READABLE}; try Q4_K_M or Q8_0")


def choose(repository: str, choice: str, files: Collection[str]) -> list[str]:
    """The file, or all the parts of a split one. `choice` is a file's name, or the type that ends it."""
    models = {PART.sub(".gguf", file): file for file in sorted(files) if file.endswith(".gguf")}
    models |= {file: file for file in models if file in files}  # where a model is there both whole and split
    ending = re.compile(rf"(^|[-_./]){_SPELLINGS.get(choice.upper(), re.escape(choice))}\.gguf$", re.IGNORECASE)
    if choice.endswith(".gguf"):
        found = [choice] if choice in files else [models[choice]] if choice in models else []
    else:  # an mmproj file holds a vision encoder, which goes with a model
        found = [file for model, file in models.items() if ending.search(model) and "mmproj" not in model]
    if len(found) > 1:
        raise InputError(f"{repository}:{choice} could be {' or '.join(found)}; put the file's name after the colon")
    if not found:
        others = f"it has {', '.join(models):.1000}" if models else "load it without the colon and what follows"
        raise MissingFileError(f"{repository} has no GGUF file for {choice}; {others}")
    return part_names(found[0])

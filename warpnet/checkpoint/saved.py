"""The folder of a quantised model: the files of the original, with one safetensors file of quantised weights.

config.json only marks the folder. The format and its version are in the weights' own header, so that saving again
replaces one file.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.files import opened
from warpnet.checkpoint.folder import Checkpoint, is_foreign, is_fp8, is_mxfp4
from warpnet.checkpoint.manifest import GENERATION_FILES, Manifest
from warpnet.checkpoint.mapped import read_metadata
from warpnet.checkpoint.tensors import write_safetensors
from warpnet.checkpoint.weights import INDEX_FILE, SINGLE_FILE
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError
from warpnet.formats import FORMATS

VERSION = 1
_KEY, _METHOD = "quantization_config", "warpnet"


class Companions(NamedTuple):
    """What a save holds beside the transformer's weights, which go in its subfolder `inner`."""

    files: Mapping[Path, bytes]
    inner: Path


def is_saved(config: Config) -> bool:
    """Whether `save_folder` wrote this config. A quantised checkpoint that WarpNet cannot read is refused."""
    if _KEY not in config or is_mxfp4(config):
        return False
    if is_fp8(config):
        from warpnet.checkpoint.foreign_fp8 import read_blocks

        read_blocks(config)
        return False
    if is_foreign(config):
        from warpnet.checkpoint.foreign import read_method

        read_method(config)
        return False
    section = config.section(_KEY)
    method = section.text(
        "quant_method", "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & {*section.values} else ""
    )
    if method != _METHOD:
        maker = method[:40] or "another library"
        raise config.unsupported(
            _KEY, f"instead of weights quantised by {maker}, load the original with quantize='int4'"
        )
    return True


def saved_format(checkpoint: Checkpoint) -> str | None:
    """The format of a saved model, or None for an ordinary checkpoint."""
    if not is_saved(checkpoint.config):
        return None
    path = checkpoint.path(SINGLE_FILE)
    header = Config(read_metadata(path), f"the header of {path}")
    if header.text("warpnet_version") != str(VERSION):
        raise header.unsupported("warpnet_version", f"this release reads format version {VERSION}, so upgrade WarpNet")
    return header.choice("warpnet_format", FORMATS)


def save_folder(
    folder: str | os.PathLike[str], companions: Companions, form: str, tensors: Mapping[str, Tensor | Array]
) -> None:
    """Write `companions` with `tensors` as the transformer's weights. One rename makes the result visible."""
    if not isinstance(folder, str | os.PathLike) or not str(folder) or "\0" in str(folder):
        raise InputTypeError(f"save: folder must be a folder's path, got {folder!r:.60}")
    target, (files, inner) = Path(os.path.realpath(os.path.expanduser(folder))), companions
    metadata = {"warpnet_format": form, "warpnet_version": str(VERSION)}
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        if target.exists() and any(target.iterdir()):
            if not all((target / name).is_file() and (target / name).read_bytes() == files[name] for name in files):
                raise InputError(f"save: {target} holds something other than a save of this model; name a new folder")
            return write_safetensors(tensors, target / inner / SINGLE_FILE, metadata, "save")
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            with (partial / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        write_safetensors(tensors, partial / inner / SINGLE_FILE, metadata, "save")
        partial.replace(target)
    except OSError as error:
        raise InputError(f"save: cannot write {target}: {error.strerror or error}") from error
    finally:
        import shutil  # which brings the compression libraries, and would slow every load

        shutil.rmtree(partial, ignore_errors=True)


def read_companions(source: Checkpoint, transformer: Checkpoint) -> Companions:
    """All that loading reads but the transformer's weights, with its config marked."""
    weights, inner, files = transformer.weights(), transformer.folder.relative_to(source.folder), {}

    def fetch(name: str) -> bool:
        path = Path(name)
        is_weights = path == inner / INDEX_FILE or (path.parent == inner and path.suffix == ".safetensors")
        if (found := source.has(name)) and not is_weights:
            with opened(source.path(name)) as (file, _):
                files[path] = file.read()
        return found

    Manifest(source.folder, fetch, locate=source.path).gather()
    for name in (*GENERATION_FILES, "LICENSE"):
        fetch(str(inner / name))
    config = transformer.config.values | {_KEY: {"quant_method": _METHOD}}
    if weights.mostly("bfloat16"):  # which decides the default dtype, and quantised weights no longer show it
        config["dtype"] = "bfloat16"
    return Companions(files | {inner / "config.json": json.dumps(config, indent=2).encode() + b"\n"}, inner)

"""The arguments of `load`, checked. They give the same model again, in another process or on another device."""

import numbers
import os
import re
from typing import NamedTuple

from warpnet.checkpoint import Checkpoint
from warpnet.errors import InputError, InputTypeError
from warpnet.tasks.arguments import count

NGRAM = "ngram"

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


class Recipe(NamedTuple):
    """Its fields are `load`'s parameters."""

    name_or_folder: str
    device: str
    dtype: str | None
    quantize: str | None
    revision: str | None
    speculate: str | None = None
    draft_tokens: int | None = None
    max_memory: int | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    cache_dtype: str | None = None


def pinned(name_or_folder: str | os.PathLike[str], checkpoint: Checkpoint) -> tuple[str, str | None]:
    """The name and revision that open the same files again."""
    return str(name_or_folder if checkpoint.commit else checkpoint.folder), checkpoint.commit  # a branch may move on


def open_adapter(adapter: object, revision: str | None) -> Checkpoint | None:
    """The files of the adapter, if one is named."""
    if adapter is None:
        if revision is not None:
            raise InputError("adapter_revision is a revision of the adapter, so it needs adapter too")
        return None
    if not isinstance(adapter, str | os.PathLike) or not str(adapter):
        raise InputTypeError(f"adapter must be one LoRA adapter's hub name or folder, got {adapter!r:.60}")
    return Checkpoint.open(adapter, revision)


def read_speculate(speculate: object, draft_tokens: object) -> tuple[str | None, int | None]:
    """`NGRAM`, a draft model's name or folder, or None; and the fixed depth, if any."""
    if speculate is None:
        if draft_tokens is not None:
            raise InputError("draft_tokens says how far to speculate, so it needs speculate too")
        return None, None
    from warpnet.core.ops.speculate import MOST_DRAFTS

    if not isinstance(speculate, str | os.PathLike) or not str(speculate):
        raise InputTypeError(f"speculate must be 'ngram', or a draft model's name or folder; got {speculate!r:.60}")
    name = os.fspath(speculate)
    if isinstance(speculate, os.PathLike) or (os.path.exists(os.path.expanduser(name)) and name != NGRAM):
        name = os.path.abspath(os.path.expanduser(name))
    return name, None if draft_tokens is None else count("draft_tokens", draft_tokens, MOST_DRAFTS)


def read_max_memory(value: object) -> int | None:
    """Bytes, from a number of them or from a size such as "6GB" (10^9 each) or "512MiB" (2^20 each)."""
    expected = "max_memory must be a number of bytes, or a size such as '6GB' or '512MiB'"
    if value is None:
        return None
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise (InputError if isinstance(value, str) else InputTypeError)(f"{expected}; got {value!r:.60}")
    if not 1 <= float(value) < 2**63:
        raise InputError(f"{expected}; got {value!r:.60}")
    return int(float(value))

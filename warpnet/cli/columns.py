"""Finds columns, and keys of JSON objects, by the names that a user types."""

import unicodedata
from collections.abc import Sequence

from warpnet.errors import InputError

Column = str | tuple[str, ...]
"""A name that the user typed, or else the usual names, of which the first is preferred."""

TEXT_NAMES = ("text", "sentence", "document", "passage", "content", "image")
PROMPT_NAMES = ("prompt", "text", "question")


def matches(names: Sequence[str], wanted: Column) -> list[int]:
    """Where `wanted` is among `names`, in any letter case unless one is exact."""
    if isinstance(wanted, tuple):
        return matches(names, wanted[0]) or [i for i, name in enumerate(names) if _fold(name) in wanted]
    exact = [i for i, name in enumerate(names) if name == wanted]
    return exact or [i for i, name in enumerate(names) if _fold(name) == _fold(wanted)]


def place_of(names: Sequence[str], wanted: Column, noun: str, where: str) -> int:
    """The one place of `wanted` among `names`. `where` starts the message if there is none, or several."""
    found = matches(names, wanted)
    if len(found) != 1:
        raise InputError(f"{where}: {mismatch(names, wanted, noun)}")
    return found[0]


def mismatch(names: Sequence[str], wanted: Column, noun: str) -> str:
    """Why `wanted` does not pick exactly one of `names`. `noun` is "column" or "key"."""
    found = matches(names, wanted)
    if found:
        return f"the {noun}s {_listed([names[i] for i in found])} all fit; give one a name of its own to --column"
    name = wanted[0] if isinstance(wanted, tuple) else wanted
    return f"no {noun} is called {name!r}; choose from {_listed(names)} with --column"


def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")

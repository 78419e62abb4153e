"""Reads what lies around a decoder's blocks: the word table and the heads."""

import warnings
from dataclasses import replace
from typing import NamedTuple

from warpnet.checkpoint.manifest import GENERATING_CLASSES
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Matrix
from warpnet.errors import OutOfMemoryError, WarpNetWarning
from warpnet.models.builder import Builder
from warpnet.models.layers import Head

_HEAD = "lm_head.weight"


class Ends(NamedTuple):
    """The `DecoderNetwork`'s fields of the same names."""

    word_table: Matrix
    vocabulary_head: Matrix | None
    head: Head | None
    causal: bool
    padding_id: int | None


def read_ends(build: Builder, words: str, vocab_size: int, width: int, *, tied: bool) -> Ends:
    """`words` names the word table, and `tied` is the family's default. Call this first: it checks for room."""
    config, causal = build.config, build.config.flag("is_causal", True)
    words, head = _sources(build, words, config.flag("tie_word_embeddings", tied), causal)
    if _HEAD not in (words, head):
        build.weights.ignore(_HEAD)
    _require_room(build)
    shape = vocab_size, width
    table = build.matrix({words: shape}, table=True)
    vocabulary_head = None if head is None else table if head == words else build.matrix({head: shape}, table=True)
    if not build.classifies():
        return Ends(table, vocabulary_head, None, causal, None)
    padding = config.integer("pad_token_id", minimum=-1) if "pad_token_id" in config else None
    return Ends(
        table, vocabulary_head, replace(build.head("score", width, bias=False), pooling="last"), causal, padding
    )


def _sources(build: Builder, words: str, tied: bool, causal: bool) -> tuple[str, str | None]:
    """The tensors that serve as the word table and as the vocabulary head."""
    weights, classes = build.weights, build.config.texts("architectures")
    generates = any(name.endswith(GENERATING_CLASSES) for name in classes)
    if tied and words not in weights and _HEAD in weights:
        words = _HEAD
    if not causal:
        return words, None
    if _HEAD not in weights:
        if tied:
            return words, words if generates or not classes else None
        # Embedders are saved from the bare body, yet may keep the name of the class that they were trained from.
        return words, _HEAD if generates and weights.prefixed else None
    if tied and (words == _HEAD or weights.equal(words, _HEAD)):
        return words, words
    if tied:
        message = f"{weights.source}: tie_word_embeddings is true, but {words!r} and {_HEAD!r} differ; both are kept"
        warnings.warn(message, WarpNetWarning, stacklevel=2)
    return words, _HEAD


def _require_room(build: Builder) -> None:
    needed, free = build.needed_bytes(), build.backend.free_bytes()
    if needed > free:
        plain, cure = type(build) is Builder, "a smaller model or another device"
        if plain and build.dtype == "float32" and needed <= 2 * free:
            cure = "dtype=bfloat16"
        elif plain and needed <= 1.25 * NUMPY[build.dtype].itemsize * free:
            cure = "quantize='int4'"
        form = f"in {build.dtype}" if plain else "quantised"
        raise OutOfMemoryError(
            f"{build.weights.source}: the weights take {needed:,} bytes {form}, but {build.backend.name} has "
            f"{free:,} free; free some, or use {cure}"
        )

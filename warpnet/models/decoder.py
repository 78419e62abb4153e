"""A decoder, and the reading of what lies around its blocks: the token embedding and the heads."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint.manifest import GENERATING_CLASSES
from warpnet.core.batch import Batch
from warpnet.core.dtypes import Array
from warpnet.core.operands import Matrix, Norm, WeightFormat
from warpnet.core.paging import KVState
from warpnet.core.recurrence import RecurrentState
from warpnet.core.tensor import Tensor
from warpnet.errors import OutOfMemoryError, WarpNetWarning
from warpnet.formats import INT4, INT8
from warpnet.models.builder import Builder
from warpnet.models.layers import Block, Embedding, Head, Projection, normalize
from warpnet.models.networks import TextNetwork
from warpnet.models.sources import bytes_to_quantize

_LM_HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderNetwork(TextNetwork):
    """A text network whose residual stream and logits are float32, and whose layers can keep state between steps."""

    hidden_norm: Norm
    """`final_norm` in float32, and without the `logit_scale`."""
    short_tokens: int | None = None
    """With LongRoPE, the longest sequence that uses the short factors."""

    needs_special_tokens = False

    @property
    def states(self) -> list[KVState | RecurrentState]:
        """What each layer keeps between steps."""
        return [block.attention.state for block in self.blocks]

    def position_offset(self, length: int) -> int:
        """What to add to the positions of a sequence this long in all. Keys cached under another offset are stale."""
        return self.short_tokens if self.short_tokens is not None and length > self.short_tokens else 0

    def positions(self, ids: Array, lengths: Sequence[int]) -> Array | None:
        if not self.position_offset(max(lengths)):
            return None
        return np.concatenate([np.arange(length) + self.position_offset(length) for length in lengths])

    def encode(self, batch: Batch) -> Tensor:
        return normalize(self._stream_of(batch), self.hidden_norm)


class Vocabulary(NamedTuple):
    """A decoder's two matrices that have a row for each token. They are one and the same where they are tied."""

    embedding: Matrix
    lm_head: Matrix | None


def read_vocabulary(build: Builder, name: str, vocab_size: int, width: int, *, tied: bool) -> Vocabulary:
    """`name` is the token embedding's, and `tied` is the family's default. Call this first: it checks for room."""
    name, head = _sources(build, name, build.config.flag("tie_word_embeddings", tied))
    if _LM_HEAD not in (name, head):
        build.weights.ignore(_LM_HEAD)
    require_room(build, (INT8, INT4))
    embedding = build.matrix({name: (vocab_size, width)}, table=True)
    if head is None or head == name:
        return Vocabulary(embedding, None if head is None else embedding)
    return Vocabulary(embedding, build.matrix({head: (vocab_size, width)}, table=True))


def assemble(
    build: Builder,
    vocabulary: Vocabulary,
    blocks: Sequence[Block],
    final_norm: Norm,
    max_tokens: int,
    *,
    positions: Tensor | None = None,
    short_tokens: int | None = None,
    logit_scale: float = 1.0,
) -> DecoderNetwork:
    """The network of a family's parts. `final_norm` is in float32, and `positions` is a learned table."""
    config, head, padding_id = build.config, None, None
    if build.classifies():
        head = _classifier(build, vocabulary.embedding.shape[1])
        padding_id = config.integer("pad_token_id", minimum=-1) if "pad_token_id" in config else None
    gain, shift = (
        None if vector is None else build.upload("the final norm", vector.numpy() * logit_scale)
        for vector in (final_norm.weight, final_norm.bias)
    )
    return DecoderNetwork(
        embedding=Embedding(vocabulary.embedding, positions, dtype="float32"),
        blocks=tuple(blocks),
        final_norm=replace(final_norm, weight=gain, bias=shift),
        hidden_norm=final_norm,
        lm_head=None if vocabulary.lm_head is None else Projection(vocabulary.lm_head),
        logit_scale=logit_scale,
        head=head,
        causal=is_causal(build),
        padding_id=padding_id,
        max_tokens=max_tokens,
        short_tokens=short_tokens,
    )


def is_causal(build: Builder) -> bool:
    """Embedders that were made from a decoder may attend both ways."""
    return build.config.flag("is_causal", True)


def _classifier(build: Builder, width: int) -> Head:
    return replace(build.head("score", width, bias=False), pooling="last")


def _sources(build: Builder, embedding: str, tied: bool) -> tuple[str, str | None]:
    """The tensors that serve as the token embedding and as the LM head."""
    weights, classes = build.weights, build.config.texts("architectures")
    generates = any(name.endswith(GENERATING_CLASSES) for name in classes)
    if tied and embedding not in weights and _LM_HEAD in weights:
        embedding = _LM_HEAD
    if not is_causal(build):
        return embedding, None
    if _LM_HEAD not in weights:
        if tied:
            return embedding, embedding if generates or not classes else None
        # Embedders are saved from the bare body, yet may keep the name of the class that they were trained from.
        return embedding, _LM_HEAD if generates and weights.prefixed else None
    if tied and (embedding == _LM_HEAD or weights.equal(embedding, _LM_HEAD)):
        return embedding, embedding
    if tied:
        message = f"{weights.source}: tie_word_embeddings is true, but {embedding!r} and {_LM_HEAD!r} differ"
        warnings.warn(f"{message}; both are kept", WarpNetWarning, stacklevel=2)
    return embedding, _LM_HEAD


def require_room(build: Builder, formats: Sequence[WeightFormat] = ()) -> None:
    """Refuse weights that could not fit, before any is read. The error offers those of the `formats` that would."""
    source, backend, ranks = build.source, build.ranks or build.source.backend, build.ranks.count if build.ranks else 1
    needed, room = source.needed_bytes(build.dtype) // ranks, backend.free_bytes()
    limit = f"{backend.name} has {room:,} free; free some"
    if source.most_bytes is not None and source.most_bytes < room:
        room, limit = source.most_bytes, f"max_memory leaves {source.most_bytes:,}; raise it"
    if needed <= room:
        return
    weights, sizes = build.weights, {"dtype=bfloat16": source.needed_bytes("bfloat16")}
    if not weights.quantized_by and not any(array.dtype == np.uint8 for array in weights.unread().values()):
        sizes |= {f"quantize={format.name!r}": bytes_to_quantize(weights, format, build.dtype) for format in formats}
    cures = [f"{option}, which takes {size // ranks:,}" for option, size in sizes.items() if size // ranks <= room]
    form = ("quantised" if source.format else f"in {build.dtype}") + (" for each rank" if build.ranks else "")
    raise OutOfMemoryError(
        f"{weights.source}: the weights take {needed:,} bytes {form}, but {limit}, "
        f"or use {', or '.join(cures) or 'a smaller model or another device'}"
    )

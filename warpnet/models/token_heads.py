"""An encoder's heads that give logits for each token. A head is read on first use, so an embedder never pays for it."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from warpnet.core.operands import Matrix, Norm
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models.builder import Builder
from warpnet.models.layers import Projection, normalize
from warpnet.models.settings import EncoderSettings


@dataclass(frozen=True)
class TokenHead:
    """An optional float32 layer and its norm, then the projection to logits. `labels` names a tagger's columns."""

    out: Projection
    dense: Projection | None = None
    norm: Norm | None = None
    labels: tuple[str, ...] = ()

    def __call__(self, hidden: Tensor) -> Tensor:
        """Float32 logits, a row for each row of `hidden`."""
        x = hidden.to(dtype="float32")
        x = normalize(x if self.dense is None else self.dense(x), self.norm)
        return self.out(x.to(dtype=self.out.weight.dtype), dtype="float32")


class TokenHeads:
    """The heads that a checkpoint has, by task: "tag", "answer" or "fill_mask"."""

    def __init__(self, readers: Mapping[str, Callable[[], TokenHead]]) -> None:
        self._readers = readers
        self._heads: dict[str, TokenHead] = {}
        self._lock = threading.Lock()

    def __contains__(self, task: str) -> bool:
        return task in self._readers

    def __getitem__(self, task: str) -> TokenHead:
        with self._lock:
            if task not in self._heads:
                self._heads[task] = self._readers[task]()
            return self._heads[task]


class MaskedLayers(NamedTuple):
    """What a checkpoint calls the layers of its masked-language head."""

    dense: str
    norm: str
    decoder: str
    shared_bias: str | None = None
    """The name under which the decoder's bias may be stored instead of its own."""
    activation: str | None = None
    """That of `dense`, unless it is the blocks' own."""


def has_class(build: Builder, suffix: str) -> bool:
    """Whether the config names a class such as "ForTokenClassification", whose tensors can look like another's."""
    return any(name.endswith(suffix) for name in build.config.texts("architectures"))


def vocabulary_projection(
    build: Builder, layers: MaskedLayers, table: Matrix, table_name: str, *, bias: bool = True
) -> Projection:
    """A masked-language head's last layer. It shares the token embedding `table` unless it has weights of its own."""
    weights, weight_name, bias_name = build.weights, f"{layers.decoder}.weight", f"{layers.decoder}.bias"
    if table_name in weights.computed:  # peft would give the head the embedding as it was before
        raise UnsupportedError(
            f"{weights.source}: an adapter changes {table_name!r}, which the masked-language head may share; "
            "merge it with peft's merge_and_unload, and load what that saves"
        )
    if weight_name in weights:
        tied = weight_name not in weights.computed and weights.equal(weight_name, table_name)
    elif weight_name in weights.computed:
        raise UnsupportedError(
            f"{weights.source}: an adapter changes {weight_name!r}, which is stored only as the token embedding; "
            "save the base model with a copy of the embedding under that name"
        )
    else:
        tied = build.config.flag("tie_word_embeddings", True)
    if layers.shared_bias and bias_name not in weights:
        bias_name = layers.shared_bias
    weight = table if tied else build.tensor(weight_name, *table.shape)
    return Projection(weight, build.tensor(bias_name, table.shape[0]) if bias else None)


def bert_style_heads(build: Builder, settings: EncoderSettings, layers: MaskedLayers, table: Matrix) -> TokenHeads:
    """The heads of a family in which tagging and answering take one linear layer each."""
    width = settings.width

    def tagger() -> TokenHead:
        head = build.head("classifier", width)
        return TokenHead(head.classifier, labels=head.labels)

    def filler() -> TokenHead:
        dense = build.dense(layers.dense, width, width, layers.activation or settings.activation)
        norm = build.float32.layer_norm(layers.norm, width, settings.eps)
        return TokenHead(vocabulary_projection(build, layers, table, "embeddings.word_embeddings.weight"), dense, norm)

    readers: dict[str, Callable[[], TokenHead]] = {}
    if has_class(build, "ForTokenClassification") and "classifier.weight" in build.weights:
        readers["tag"] = tagger
    if "qa_outputs.weight" in build.weights:
        readers["answer"] = lambda: TokenHead(build.dense("qa_outputs", 2, width, None))
    if f"{layers.dense}.weight" in build.weights:
        readers["fill_mask"] = filler
    return TokenHeads(readers)

"""A multimodal checkpoint runs as its text model."""

from collections.abc import Sequence
from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder

# transformers reads these at the top level.
_SHARED = ("architectures", "tie_word_embeddings", "id2label", "num_labels")


def text_model(build: Builder, model_type: str, towers: Sequence[str], *, tied: bool) -> Builder:
    """The builder of the `text_config`. The tensors that start with one of `towers` are left unread.

    `tied` is the multimodal class's default.
    """
    config, text = build.config, build.config.section("text_config")
    text.choice("model_type", (model_type,), model_type)
    values = {"tie_word_embeddings": tied} | text.values | {key: config.values[key] for key in _SHARED if key in config}
    build.weights.ignore(*towers)
    return replace(build, config=Config(values, config.source, "text_config."))

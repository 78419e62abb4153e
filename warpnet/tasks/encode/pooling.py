"""Hidden states to one vector an input, by sentence-transformers' modules. Everything here is float32."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from warpnet.checkpoint import Checkpoint, Config
from warpnet.core import ops
from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm, Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.tasks.layout import Layout, optional_config

if TYPE_CHECKING:
    from warpnet.models import Network
    from warpnet.models.builder import Builder
    from warpnet.models.layers import Projection
    from warpnet.models.networks import Embedder

Step = Callable[[Tensor], Tensor]

# Each mode's name in `ops.Pool` and its old flag, in the order in which flagged modes are joined.
_MODES = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_TOKENS, _SENTENCE, _SCORES = "token_embeddings", "sentence_embedding", "scores"
_UNIT_LENGTH = Norm("l2", 1e-12)


@dataclass(frozen=True)
class Pooler:
    """Steps on each token, pooling, then steps on each vector."""

    token_steps: tuple[Step, ...]
    modes: tuple[str, ...]
    steps: tuple[Step, ...]
    width: int
    include_prompt: bool
    normalizes: bool
    """Whether the checkpoint ends in a Normalize module, which is left out of `steps`."""
    gives_scores: bool
    """Whether the vectors are a cross-encoder's logits."""
    token_width: int = 0
    later_token_modules: tuple[tuple[str, Checkpoint], ...] = ()
    """Those that change the tokens' states after pooling, and so change no vector."""
    embedder: Embedder | None = None
    """Takes the place of `modes`."""

    def __call__(self, hidden: Tensor, sequences: Sequences, *, normalize: bool = False) -> Tensor:
        for step in self.token_steps:
            hidden = step(hidden.to(dtype="float32"))
        x = self.embedder(hidden, sequences) if self.embedder else ops.Pool(hidden, sequences, self.modes).run()
        for step in self.steps:
            x = step(x)
        return _unit_length(x) if normalize else x


class TokenModules:
    """Hidden states to sentence-transformers' token embeddings. What `Pooler` left unread is read on first use."""

    def __init__(self, pooler: Pooler, backend: Backend) -> None:
        self._steps, self._width = list(pooler.token_steps), pooler.token_width
        self._unread, self._backend, self._lock = list(pooler.later_token_modules), backend, threading.Lock()

    def width(self) -> int:
        """Of a token's embedding. Ask for it before the first call."""
        with self._lock:
            while self._unread:
                step, self._width = _step(*self._unread[0], self._backend, self._width)
                self._steps.append(step)
                del self._unread[0]
            return self._width

    def __call__(self, hidden: Tensor, _: Sequences) -> Tensor:
        hidden = hidden.to(dtype="float32")
        for step in self._steps:
            hidden = step(hidden)
        return hidden


def load_pooler(layout: Layout, backend: Backend, network: Network) -> Pooler:
    """The modules that follow `network`. Without any: its own way, the mean, or a language model's last token."""
    classes, width = layout.transformer.config.texts("architectures"), network.hidden_size
    if (own := network.embedder) and not layout.modules:
        size = width if own.projection is None else own.projection.weight.shape[0]
        return Pooler((), (), (), size, True, normalizes=False, gives_scores=False, token_width=width, embedder=own)
    causal = network.causal and "".join(classes[:1]).endswith("ForCausalLM")
    token_steps: list[Step] = []
    vector_steps: list[Step] = []
    modes: tuple[str, ...] = ("last",) if causal else ("mean",)
    steps, feature, include_prompt = token_steps, _TOKENS, True
    token_width, later = width, []
    for kind, folder in layout.modules:
        if kind in ("Dropout", "SpladePooling"):
            continue
        if kind == "LogitScore":
            if feature != _TOKENS or steps or not network.lm_head:
                raise UnsupportedError(f"{folder.folder}: a LogitScore module must directly follow a language model")
            modes, steps, feature, width = ("last",), vector_steps, _SCORES, 1
            steps.append(_logit_score(folder.config, network, backend))
            continue
        config = optional_config(folder, "config.json") if kind == "Normalize" else folder.config
        if kind == "Pooling":
            key = "embedding_dimension" if "embedding_dimension" in config else "word_embedding_dimension"
            _require_width(config, key, width)
            modes, include_prompt = _pooling_modes(config), config.flag("include_prompt", True)
            steps, feature, width = vector_steps, _SENTENCE, width * len(modes)
            continue
        reads = config.choice("module_input_name", (_TOKENS, _SENTENCE, _SCORES), _SENTENCE)
        writes = config.choice("module_output_name", (reads, _SCORES) if reads == _SENTENCE else (reads,), reads)
        if reads != feature:
            if reads == _TOKENS:
                later.append((kind, folder))
            if reads == _TOKENS or kind == "Normalize":
                continue  # it changes something that no vector is made from
            raise config.invalid("module_input_name", f"{feature!r}, which the module before it gives")
        step, width = _step(kind, folder, backend, width)
        token_width = width if reads == _TOKENS else token_width
        steps.append(step)
        feature = writes
    normalizes = feature == _SENTENCE and vector_steps[-1:] == [_unit_length]
    final_steps = tuple(vector_steps[:-1] if normalizes else vector_steps)
    return Pooler(
        tuple(token_steps),
        modes,
        final_steps,
        width,
        include_prompt,
        normalizes,
        feature == _SCORES,
        token_width,
        tuple(later),
    )


def yes_or_no(network: Network, backend: Backend, yes: int, no: int) -> Pooler:
    """Scores a pair as a LogitScore module with these two tokens does."""
    step = _logit_score(Config({"true_token_id": yes, "false_token_id": no}, "the tokens yes and no"), network, backend)
    return Pooler((), ("last",), (step,), 1, include_prompt=True, normalizes=False, gives_scores=True)


def torch_class(config: Config, key: str, supported: list[str], default: str) -> str:
    """The name of the `torch.nn` class that a setting gives the path of."""
    path = config.text(key, f"torch.nn.{default}")
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in supported:
        raise config.unsupported(key, f"it supports torch.nn's {', '.join(supported)}")
    return name


def _pooling_modes(config: Config) -> tuple[str, ...]:
    if "pooling_mode" not in config:
        flagged = [mode for mode, flag in _MODES.values() if config.flag(f"pooling_mode_{flag}", False)]
        return tuple(flagged or ["mean"])
    several = isinstance(config.values["pooling_mode"], list)
    names = config.texts("pooling_mode") if several else [config.text("pooling_mode")]
    if not names or not set(names) <= set(_MODES):
        raise config.unsupported("pooling_mode", f"it supports {', '.join(_MODES)}")
    return tuple(_MODES[name][0] for name in names)


def _require_width(config: Config, key: str, width: int) -> None:
    if config.integer(key, width) != width:
        raise config.invalid(key, f"{width}, the width of the module before it")


def _step(kind: str, folder: Checkpoint, backend: Backend, width: int) -> tuple[Step, int]:
    if kind == "Dense":
        return _dense(folder, backend, width)
    return _layer_norm(folder, backend, width) if kind == "LayerNorm" else _unit_length, width


def _dense(folder: Checkpoint, backend: Backend, width: int) -> tuple[Step, int]:
    config = folder.config
    _require_width(config, "in_features", width)
    rows, residual = config.integer("out_features"), config.flag("use_residual", False)
    activation = _ACTIVATIONS[torch_class(config, "activation_function", list(_ACTIVATIONS), "Tanh")]
    build = _builder(folder, backend)
    linear = build.dense("linear", rows, width, activation, bias=config.flag("bias", True))
    shortcut = build.dense("residual", rows, width, None, bias=False) if residual and rows != width else None
    build.weights.finish()
    return partial(_with_residual, linear, shortcut) if residual else linear, rows


def _builder(folder: Checkpoint, backend: Backend) -> Builder:
    from warpnet.models.builder import Builder
    from warpnet.models.sources import WeightSource

    return Builder(folder.config, WeightSource(folder.weights(), backend), "float32")


def _with_residual(linear: Projection, shortcut: Projection | None, x: Tensor) -> Tensor:
    return linear(x, residual=x if shortcut is None else shortcut(x))


def _logit_score(config: Config, network: Network, backend: Backend) -> Step:
    """The true token's logit less the false one's, which takes two rows of the head rather than all of them."""
    from warpnet.models.layers import Projection

    assert network.lm_head
    lm_head = network.lm_head.weight

    def row(key: str) -> Array:
        token = config.integer(key, minimum=0, maximum=lm_head.shape[0] - 1)
        ids = backend.upload(np.array([token], np.int32))
        return ops.Embed(((lm_head, ids),), dtype="float32").run().numpy()

    config.choice("module_input_name", ("causal_logits",), "causal_logits")
    rows = np.concatenate([row("true_token_id"), *([row("false_token_id")] if "false_token_id" in config else [])])
    signs = np.array([[1, -1]], np.float32)[:, : len(rows)]
    if network.logit_cap is None:
        return Projection(backend.upload(signs @ rows * network.logit_scale, lasting=True))
    logits, difference = (Projection(backend.upload(x, lasting=True)) for x in (rows * network.logit_scale, signs))
    return lambda hidden: difference(network.capped(logits(hidden)))


def _layer_norm(folder: Checkpoint, backend: Backend, width: int) -> Step:
    build = _builder(folder, backend)
    norm = build.layer_norm("norm", width, 1e-5)
    build.weights.finish()
    return lambda x: ops.Normalize(x, norm).run()


def _unit_length(x: Tensor) -> Tensor:
    return ops.Normalize(x, _UNIT_LENGTH).run()

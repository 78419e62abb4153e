"""A LoRA adapter as peft saves it: a low-rank update for some of a model's matrices, and perhaps whole tensors."""

import re
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.folder import Checkpoint
from warpnet.checkpoint.keys import KeyTable
from warpnet.checkpoint.manifest import ADAPTER_FILE, ADAPTER_WEIGHTS
from warpnet.checkpoint.mapped import map_file, release
from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError, UnsupportedError

MERGE_IT = "merge it with peft's merge_and_unload, and load what that saves"
_KEYS = KeyTable(
    applied=(
        *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "init_lora_weights"),
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora"),
        *("modules_to_save", "ensure_weight_tying", "target_parameters", "peft_version"),
    ),
    harmless=(
        # The adapter's tensors show which layers these chose.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
        *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
        *("eva_config", "loftq_config", "corda_config", "astra_config", "velora_config"),
    ),
    refused={
        **dict.fromkeys(("alora_invocation_tokens", "arrow_config"), "its effect varies by token, so cannot be merged"),
        **dict.fromkeys(("lora_bias", "trainable_token_indices", "layer_replication"), MERGE_IT),
        **dict.fromkeys(("use_qalora", "use_bdlora", "megatron_config", "kasa_config"), MERGE_IT),
        **dict.fromkeys(("lora_ga_config", "monteclora_config"), MERGE_IT),
    },
)
# The others, such as PiSSA, also change the base model's weights, in a way that the adapter does not hold.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)\.")
_SIMPLE_PATTERN = re.compile(r"[^*+?{(]*([*+][^*+?{(]*){0,2}")  # which cannot backtrack for long
_LONGEST_NAME = 200
_STACKS = ("gate_up_proj", "down_proj")  # the parameters of a layer of experts, in the order in which peft wraps them


class Update(NamedTuple):
    """`scale * b @ a`, to be added to a matrix. DoRA then gives each row the length in `magnitudes`."""

    a: Array
    b: Array
    scale: float
    magnitudes: Array | None
    transposed: bool
    """The matrix is stored as (in, out), as embeddings and GPT-2's layers are."""
    experts: int = 1
    """The matrices in a stack, for each of which `a` has rows and `b` has columns."""

    @property
    def shape(self) -> tuple[int, int]:
        """Of the stored matrix that it fits."""
        rows, columns = len(self.b), self.a.shape[1]
        return (columns, rows) if self.transposed else (rows, columns)

    def added_to(self, stored: Array) -> Array:
        """The merged matrix, in float32."""
        a, b = self.a.astype(np.float32), self.b.astype(np.float32) * np.float32(self.scale)
        merged: Array = a.T @ b.T if self.transposed else b @ a
        merged += stored
        release(stored)
        if self.magnitudes is not None:
            rows = merged.T if self.transposed else merged
            rows *= (self.magnitudes.astype(np.float32) / np.linalg.norm(rows, axis=1))[:, None]
        return merged


class Lora:
    """An adapter's settings and tensors. The names are those of the base model's tensors, with any prefix."""

    def __init__(self, folder: Checkpoint) -> None:
        self.config = _read_settings(folder)
        self.source = folder.path(ADAPTER_WEIGHTS)
        if not folder.has(ADAPTER_WEIGHTS) and folder.has("adapter_model.bin"):
            raise UnsupportedError(
                f"{folder.folder} has adapter_model.bin but no {ADAPTER_WEIGHTS}. WarpNet reads no pickles, since they "
                "can run code; load the adapter in peft and save it again, which writes safetensors"
            )
        self.replacements: dict[str, Array] = {}
        factors: dict[str, dict[str, Array]] = {}
        for key, array in map_file(self.source).items():
            name = key.removeprefix("base_model.model.")
            if array.dtype.kind in "iub" or not array.ndim or len(name) > _LONGEST_NAME:
                raise self._unknown(key)
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[2]] = array
            elif ".lora_" in name:
                raise self._unknown(key)
            elif ".original_module." not in name:  # which a copy from `modules_to_save` has superseded
                self.replacements[_WRAPPER.sub(".", name)] = array
        if not factors:
            raise CheckpointError(f"{self.source} holds no LoRA matrices; save the adapter again")
        self.updates: dict[str, Update] = {}
        for layer, arrays in factors.items():
            parameter = self._targeted_parameter(layer)
            self.updates[parameter or f"{layer}.weight"] = self._update(parameter or layer, arrays, bool(parameter))

    def _targeted_parameter(self, layer: str) -> str | None:
        """The tensor that `target_parameters` chose. peft wraps a layer once for each, and the last is outermost."""
        module, targets = layer.replace(".base_layer", ""), self.config.texts("target_parameters")
        names = (f"{module}.{name}" for name in (_STACKS if module.endswith(".experts") else ["weight"]))
        chosen = [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]
        depth = layer.count(".base_layer")
        return chosen[-1 - depth] if depth < len(chosen) else None

    def _update(self, layer: str, factors: dict[str, Array], is_parameter: bool) -> Update:
        config, embedding = self.config, "embedding_A" in factors
        first, second = ("embedding_A", "embedding_B") if embedding else ("A", "B")
        wanted = {first, second, *(["magnitude_vector"] if config.flag("use_dora", False) else [])}
        if factors.keys() != wanted:
            raise CheckpointError(
                f"{self.source} has the LoRA tensors {', '.join(sorted(factors))} for {layer!r}, "
                f"but {ADAPTER_FILE} implies {', '.join(sorted(wanted))}; save the adapter again"
            )
        a, b, magnitudes = factors[first], factors[second], factors.get("magnitude_vector")
        if a.ndim != 2 or b.ndim != 2:
            raise UnsupportedError(f"{self.source} adapts the convolution {layer!r}; {MERGE_IT}")
        if embedding and magnitudes is not None:
            raise config.unsupported("use_dora", f"since it applies to the embedding {layer!r}, {MERGE_IT}")
        holder, key = self._setting(layer, "r", "rank_pattern")
        rank = holder.integer(key, 8)
        experts = max(len(a) // rank, 1) if is_parameter and layer.endswith(_STACKS) else 1
        if {len(a), b.shape[1]} != {rank * experts} or (magnitudes is not None and magnitudes.shape != (len(b),)):
            raise CheckpointError(
                f"{self.source}: the tensors for {layer!r} do not have the rank in {ADAPTER_FILE}, {rank}, or do not "
                "fit each other; check that both files belong to the same adapter"
            )
        holder, key = self._setting(layer, "lora_alpha", "alpha_pattern")
        scale = holder.number(key, 8) / (rank**0.5 if config.flag("use_rslora", False) else rank)
        # peft corrects `fan_in_fan_out` by the layer's class, so the setting cannot be trusted.
        return Update(a, b, scale, magnitudes, embedding or layer.endswith((".c_attn", ".c_proj", ".c_fc")), experts)

    def _setting(self, layer: str, usual: str, exceptions: str) -> tuple[Config, str]:
        """Where a layer's value is: under the first pattern in `exceptions` that ends its name, or else `usual`."""
        patterns = self.config.section(exceptions)
        for pattern in patterns.values:
            if len(pattern) > _LONGEST_NAME or not _SIMPLE_PATTERN.fullmatch(pattern):
                raise patterns.unsupported(pattern, "a pattern may have two of * and +, and none of ?, { and (")
            try:
                if re.match(rf"(.*\.)?({pattern})$", layer):
                    return patterns, pattern
            except re.error:
                raise self.config.invalid(exceptions, "an object whose keys are regular expressions") from None
        return self.config, usual

    def _unknown(self, key: str) -> UnsupportedError:
        return UnsupportedError(f"{self.source} holds tensor {key!r:.200}, which no plain LoRA has; {MERGE_IT}")


def _read_settings(folder: Checkpoint) -> Config:
    """An adapter's settings, unless it is of a kind that WarpNet cannot merge."""
    config = Config.read(folder.path(ADAPTER_FILE))
    config.choice("peft_type", ("LORA",))
    if config.values.get("init_lora_weights") not in _PLAIN_STARTS:
        raise config.unsupported("init_lora_weights", f"it may change the base model's weights too, so {MERGE_IT}")
    if any(name.rpartition(".")[2] not in ("weight", *_STACKS) for name in config.texts("target_parameters")):
        raise config.unsupported("target_parameters", f"it updates layers' weights and stacks of experts; {MERGE_IT}")
    _KEYS.check(config)
    return config

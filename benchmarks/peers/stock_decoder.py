"""Decoders with random weights in bfloat16: the transformers model, its checkpoint, and the check of a greedy reply."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from benchmarks.harness import accuracy
from benchmarks.harness.cases import Setup
from benchmarks.harness.limits import exclusive
from benchmarks.harness.shapes import Decoder

_SHARDS = 8
_STAGING_BYTES = 32 << 20
_CHECKED_TOKENS = 4096  # in one pass of the reference


def build(shape: Decoder, device: str) -> Any:
    """The transformers model, whose weights are the same in every process. It has no token that ends a reply."""
    import transformers

    config = transformers.AutoConfig.for_model(**shape.config, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.ndim == 1:  # biases start as 0 and gains as 1, which would hide a kernel that ignores them
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def checkpoint(setup: Setup, shape: Decoder, model: Callable[[], Any]) -> Path:
    """The folder of this shape. The first process that asks for it saves `model()` there, and the others wait."""
    folder = setup.decoders / shape.name
    with exclusive(setup.scratch / f"{shape.name}.lock"):
        if not (folder / "config.json").exists():
            _save(model(), folder)
    return folder


def _save(model: Any, folder: Path) -> None:
    """As `save_pretrained`, but with a thread for each shard and no copy of the weights on the host."""
    folder.mkdir(exist_ok=True)
    tensors = list(model.named_parameters())
    shards = {folder / f"model-{index}.safetensors": dict(tensors[index::_SHARDS]) for index in range(_SHARDS)}
    with ThreadPoolExecutor(_SHARDS) as pool:
        list(pool.map(_write_shard, shards, shards.values()))
    places = {name: path.name for path, shard in shards.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def _write_shard(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            for piece in tensor.flatten().view(torch.uint8).split(_STAGING_BYTES):
                file.write(staging[: len(piece)].copy_(piece).numpy())


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.nn.Parameter) else value


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used, since a float32 copy of the largest model would not fit beside the rest."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map(_widen, args), **{key: _widen(value) for key, value in (kwargs or {}).items()})


def shortfalls(model: Any, sequences: Sequence[Sequence[int]], prompt_length: int) -> torch.Tensor:
    """For each token after the prompt of these equally long sequences, the deviations that its logit is below the best
    of `model`'s in float32."""
    ids = torch.tensor(sequences, device=model.device)
    length = ids.shape[1]
    # Without a mask of its own, float32 attention over grouped heads would keep every score in memory.
    mask = torch.full((1, 1, length, length), -torch.inf, device=ids.device).triu_(1)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")  # TF32 holds the weights exactly, and is many times faster
    found = []
    try:
        for rows in ids.split(max(_CHECKED_TOKENS // length, 1)):
            with _InFloat32():
                output = model(rows, attention_mask=mask, use_cache=False, logits_to_keep=length - prompt_length + 1)
            logits = output.logits[:, :-1]
            chosen = logits.gather(-1, rows[:, prompt_length:, None])[..., 0]
            found.append((logits.amax(-1) - chosen) / logits.std(-1))
    finally:
        torch.set_float32_matmul_precision(precision)
    return torch.cat(found)


def check_replies(name: str, model: Any, sequences: Sequence[Sequence[int]], prompt_length: int) -> None:
    """Raise unless each reply is greedy, but for rounding."""
    accuracy.check_greedy(name, shortfalls(model, sequences, prompt_length))

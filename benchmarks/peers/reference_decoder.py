"""The transformers model that a random decoder checkpoint describes, and the check of a greedy reply against it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.checkpoints import weights
from benchmarks.harness import accuracy
from benchmarks.harness.shapes import Decoder

_CHECKED_TOKENS = 4096  # in one pass of the reference


def import_transformers() -> None:
    """Spend the seconds that importing the model's code takes now, while nothing is being timed."""
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401


def build(shape: Decoder, device: str) -> Any:
    """The model in bfloat16. Its weights are made on the device, which is quicker than reading the checkpoint."""
    import transformers

    config = transformers.AutoConfig.for_model(**shape.config, bos_token_id=None, eos_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        period = weights.period(name, tuple(parameter.shape), shape.deviation)
        values = torch.from_numpy(period.view(np.int16)).view(torch.bfloat16).to(device)
        repeated = values.repeat(math.ceil(parameter.numel() / len(values)))
        parameter.copy_(repeated[: parameter.numel()].view_as(parameter))
    return model


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.nn.Parameter) else value


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used, since a float32 copy of the largest model would not fit beside the rest."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map(_widen, args), **{key: _widen(value) for key, value in (kwargs or {}).items()})


def shortfalls(model: Any, sequences: Sequence[Sequence[int]], prompt_length: int) -> torch.Tensor:
    """The shortfall of each token after the prompt of these equally long sequences, under `model` in float32."""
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
    """Raise unless each reply is greedy, apart from rounding."""
    accuracy.check_greedy(name, shortfalls(model, sequences, prompt_length))

"""Full-size encoder checkpoints with random weights, made by transformers."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def random_checkpoint(
    architecture: str, scratch: Path, adjust: Callable[[Any], None] | None = None, **config: Any
) -> tuple[Any, Path]:
    """A float32 model of this transformers class on the GPU, and a new folder with the same weights in float16."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # the model's answers are the reference
    model_class = getattr(transformers, architecture)
    with torch.device("cuda"):
        model = model_class(model_class.config_class(**config)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start as 0 and gains as 1, which would hide a kernel that ignores them
            parameter += 0.02 * torch.randn_like(parameter)
    if adjust:
        adjust(model)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    model.half().save_pretrained(folder)
    return model.float(), folder

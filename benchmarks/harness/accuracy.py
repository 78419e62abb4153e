"""The check that every answer passes before it is timed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Rounding to bfloat16 alone moves a number by up to 0.004, and attention rounds twice. A wrong tile gives about 1.
BFLOAT16 = 2e-2
# Twelve layers in float16 stay within about 0.003.
FLOAT16_MODEL = 1e-2
FLOAT32_MODEL = 1e-4
# In standard deviations of a row of logits. Through 32 random layers, PyTorch's bfloat16 moves a logit by 0.07 and so
# picks tokens that are up to 0.25 short of the best. A token picked at random is about 4 short.
GREEDY_SHORTFALL = 0.75


class WrongAnswerError(Exception):
    """An answer is too far from the float32 result for its time to mean anything."""


def check(name: str, answer: Any, expected: Any, tolerance: float) -> None:
    """Hold every row of `answer` to a relative error. Both are float32 NumPy arrays, or both PyTorch tensors."""
    if answer.shape != expected.shape:
        raise WrongAnswerError(f"{name} gave shape {tuple(answer.shape)}, not {tuple(expected.shape)}")
    worst = float((((answer - expected) ** 2).sum(-1) / (expected**2).sum(-1)).max()) ** 0.5
    if not worst <= tolerance:
        raise WrongAnswerError(f"{name} is wrong: its worst row is off by {worst:.3g}, and {tolerance} is allowed")


def check_greedy(name: str, shortfalls: Any, limit: float = GREEDY_SHORTFALL) -> None:
    """Raise if a chosen token is too far from the best one.

    A token's shortfall is how far its reference logit lies below the largest of its row, in standard deviations.
    """
    worst = float(shortfalls.max())
    if not worst <= limit:
        raise WrongAnswerError(
            f"{name} is wrong: a token is {worst:.3g} deviations below the best, and {limit} is allowed"
        )


def reply_logits(model: Any, prompt: Sequence[int], reply: Sequence[int]) -> np.ndarray:
    """The logits before each token of `reply`, by a WarpNet model's `forward`: no cache, and no decode kernel."""
    return model.forward([*prompt, *reply[:-1]]).numpy()[len(prompt) - 1 :]


def forward_shortfalls(model: Any, prompt: Sequence[int], reply: Sequence[int]) -> np.ndarray:
    """The shortfall of each token of `reply` under `reply_logits`."""
    logits = reply_logits(model, prompt, reply)
    return (logits.max(1) - logits[np.arange(len(reply)), reply]) / logits.std(1)

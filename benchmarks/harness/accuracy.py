"""The check that every answer passes before it is timed."""

from typing import Any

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


def check_greedy(name: str, shortfalls: Any) -> None:
    """Hold each chosen token's float32 logit to the best of its row; `shortfalls` are in standard deviations."""
    worst = float(shortfalls.max())
    if not worst <= GREEDY_SHORTFALL:
        raise WrongAnswerError(
            f"{name} is wrong: a token is {worst:.3g} deviations below the best, and {GREEDY_SHORTFALL} is allowed"
        )

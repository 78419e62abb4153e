"""One sequence to be continued or scored."""

from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

from warpnet.core.dtypes import Array
from warpnet.core.kernels import KERNEL_CHOICE, KernelChoice
from warpnet.core.sampling import Sampling


class Constraint:
    """Says which tokens may come next in one reply. The engine's thread calls it."""

    def fill_mask(self, row: Array) -> None:
        """Set bit `t % 32` of the int32 `row[t // 32]` for each token `t` that is allowed, and clear the others."""
        raise NotImplementedError

    def advance(self, token: int) -> None:
        """Hear of a token that was drawn, unless it is one of the request's `end_ids`."""
        raise NotImplementedError

    @staticmethod
    def fill_masks(constraints: Mapping[int, Any], masks: Array) -> dict[int, Exception]:
        """Fill some rows of `masks`, each for a constraint of this class. Returns the errors of those that failed."""
        errors = {}
        for index, constraint in constraints.items():
            try:
                constraint.fill_mask(masks[index])
            except Exception as error:
                errors[index] = error
        return errors


@dataclass(eq=False, slots=True)
class Request:
    """Belongs to the engine from when it is submitted until `on_end`. Both callbacks run in the engine's thread."""

    tokens: list[int]
    """The prompt, then each token as it comes."""
    limit: int
    """The length at which it ends. If that is the prompt's, the prompt is only scored."""
    sampling: Sampling
    end_ids: frozenset[int]
    on_end: Callable[["Request"], object]
    """Called once, however the request ends, when its pages are free."""
    on_token: Callable[[int], bool] | None = None
    """Sees each new token but a final one of `end_ids`, and answers whether to stop."""
    constraint: Constraint | None = None
    """Needs `sampling.masked`."""
    score_from: int | None = None
    """The place, from 1, of the first token whose log-probability is wanted. Needs `sampling.top_logprobs`."""
    encoded: int = -1
    """With a speech model, the slot of the audio that it attends to."""
    context: Context = field(default_factory=copy_context)
    """The caller's, which holds its profile."""
    kernels: KernelChoice = field(default_factory=KERNEL_CHOICE.get)

    reason: str = ""
    """Why it ended: "stop", "length", "cancelled" or "error"."""
    error: BaseException | None = None
    logprobs: list[float] = field(default_factory=list)
    """One for each token from `score_from` on, as has `top_logprobs`."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    reused: int | None = None
    """How many of the prompt's tokens were found in the cache."""
    drafted: int = 0
    accepted: int = 0
    first_token_at: float = 0.0
    """By `time.perf_counter`."""

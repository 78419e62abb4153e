"""One sequence to be continued."""

from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field

from warpnet.core.step import Sampling


@dataclass(eq=False, slots=True)
class Request:
    """Belongs to the engine from when it is submitted until `on_end`. Both callbacks run in the engine's thread."""

    tokens: list[int]
    """The prompt, then each token as it comes."""
    limit: int
    """The length at which it ends, which is more than the prompt's."""
    sampling: Sampling
    end_ids: frozenset[int]
    on_end: Callable[["Request"], object]
    """Called once, however the request ends, when its pages are free."""
    on_token: Callable[[int], bool] | None = None
    """Sees each new token but a final one of `end_ids`, and answers whether to stop."""
    reason: str = ""
    """Why it ended: "stop", "length", "cancelled" or "error"."""
    error: BaseException | None = None
    reused: int | None = None
    """How many of the prompt's tokens were found in the cache."""
    first_token_at: float = 0.0
    """By `time.perf_counter`."""
    context: Context = field(default_factory=copy_context)
    """The caller's, which holds its choice of kernels."""

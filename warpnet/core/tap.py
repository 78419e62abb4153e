"""Where `warpnet.profile` hears of calls. With no profile open, a call pays for one look at `TAP` or `OPEN`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpnet.profiler.session import Session

TAP: ContextVar[Session | None] = ContextVar("warpnet_profile", default=None)
OPEN: set[Session] = set()
"""Those of every thread, so that a decoder's engine need not ask each of its requests."""

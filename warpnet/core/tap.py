"""The hooks through which `warpnet.profile` sees calls. With no profile open, a call pays for one look at them."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpnet.profiler.session import Session

TAP: ContextVar[Session | None] = ContextVar("warpnet_profile", default=None)
OPEN: set[Session] = set()
"""The open profiles of every thread, so that a decoder's engine need not ask each of its requests."""

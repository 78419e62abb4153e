"""Generation from token ids to token ids: a paged cache, and one loop that batches every caller's requests."""

from warpnet.engine.loop import Counters, Engine
from warpnet.engine.request import Constraint, Request
from warpnet.engine.speculation import Speculation

__all__ = ["Constraint", "Counters", "Engine", "Request", "Speculation"]

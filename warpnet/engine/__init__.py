"""Generation from token ids to token ids: a paged cache, and one loop that batches every caller's requests."""

from warpnet.engine.loop import Counters, Engine
from warpnet.engine.request import Request

__all__ = ["Counters", "Engine", "Request"]

"""Whole jobs on a checkpoint: texts, token ids or images in; vectors, scores, labels or texts out."""

from warpnet.tasks.faults import TruncationWarning
from warpnet.tasks.model import Model, load

__all__ = ["Model", "TruncationWarning", "load"]

"""A request while it has pages in the cache, the callers that requests come from, and the plan of a step."""

from collections import OrderedDict
from dataclasses import dataclass, field

from warpnet.core.kernels import KernelChoice
from warpnet.engine.pages import SequencePages
from warpnet.engine.request import Request
from warpnet.engine.speculation import Acceptance
from warpnet.engine.step import Entry


@dataclass(eq=False, slots=True)
class Caller:
    """The requests of one call of `Engine.submit`. The scheduler is fair between callers, not between requests."""

    kernels: KernelChoice
    waiting: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    running: int = 0


@dataclass(eq=False, slots=True)
class Running:
    """A running sequence. What a step gives for it after it has ended or been preempted is discarded."""

    request: Request
    caller: Caller
    pages: SequencePages
    offset: int
    """Of its positions."""
    length: int
    """The request's tokens, with all that the steps in flight could add."""
    unread: int
    """The tokens at the end of its prompt that no step has been planned for."""
    first_output: int
    """The place of the first row that needs logits."""
    drafts: int = 0
    """Those in flight, which `length` counts as accepted."""
    index: int = -1
    """Its place in the last step that had drafts."""
    acceptance: Acceptance = field(default_factory=Acceptance)
    live: bool = True


@dataclass(slots=True)
class Step:
    """A plan. Pack its entries before planning the next."""

    kernels: KernelChoice
    drafts: int = 0
    entries: list[Entry] = field(default_factory=list)
    sequences: list[Running] = field(default_factory=list)
    """One for each entry."""

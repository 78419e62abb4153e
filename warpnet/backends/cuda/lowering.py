"""Turns ops into kernel launches, through one function for each kind of op. Nothing here touches a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.target import Target
from warpnet.core.background import give_way
from warpnet.core.ops import Op
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError

_Function = TypeVar("_Function", bound=Callable[..., None])
_FUNCTIONS: dict[type[Op], Callable[..., None]] = {}


def lowers(*kinds: type[Op]) -> Callable[[_Function], _Function]:
    """Register `function(lowering, op, *results)`, which emits the launches of these kinds of op."""

    def register(function: _Function) -> _Function:
        _FUNCTIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Lowering:
    """Collects the launches of a run of ops. Scratch space appears in them as new symbols."""

    def __init__(self, target: Target, *, in_graph: bool) -> None:
        self.target = target
        self.in_graph = in_graph
        self.launches: list[Launch] = []
        self.state_writes: dict[int, list[Tensor]] = {}
        """What each op changes in place, by the index of its last launch."""
        self.notes: dict[Any, Tensor] = {}
        """Scratch tensors that one op's lowering leaves for a later one's."""

    def add(self, op: Op, results: Sequence[Tensor]) -> None:
        """Add the launches that compute `op` into `results`."""
        if results and not results[0].size:
            return
        if (function := _FUNCTIONS.get(type(op))) is None:
            raise UnsupportedError(f"the GPU has no kernel for {type(op).__name__}; use device='cpu'")
        function(self, op, *results)
        give_way()
        if written := op.writes():
            self.state_writes[len(self.launches) - 1] = written

    def compute(self, op: Op) -> Tensor:
        """Add an op that is one stage of another, and return its result."""
        (spec,) = op.check()
        result = scratch(op.reads()[0], *spec)
        self.add(op, [result])
        return result

    def emit(self, launch: Launch) -> None:
        """Add one launch."""
        self.launches.append(launch)

    def backwards(self) -> bool:
        """Whether to walk the rows backwards: each kernel starts where the last ended, with the rows still in L2."""
        return bool(self.launches) and not getattr(self.launches[-1].params, "backwards", False)

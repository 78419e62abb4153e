"""Runs a decoder's steps by replaying their recordings. Checking each op anew would slow so short a step."""

from functools import cached_property

import numpy as np

from warpnet.backends.native.library import chosen_variant
from warpnet.backends.native.replay import replay_of
from warpnet.backends.planning.arena import peak_bytes
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.program import Program


class HostStepRunner:
    """The CPU's `StepRunner`. A step frees its temporaries, so nothing is held between steps."""

    scratch_bytes = 0

    def compile(self, program: Program) -> "_Compiled":
        return _Compiled(program)

    def release(self) -> None:
        pass


class _Compiled:
    def __init__(self, program: Program) -> None:
        self.program, self.replay = program, replay_of(program, chosen_variant())

    @cached_property
    def scratch_bytes(self) -> int:
        """The temporaries inside an op take about as much again as the results."""
        return 2 * peak_bytes(self.program)

    def start(self, array: Array) -> "_Pending":
        return _Pending(self, array)


class _Pending:
    """The whole step runs when its results are asked for."""

    def __init__(self, step: _Compiled, array: Array) -> None:
        late = [np.empty(tensor.shape, dtypes.NUMPY[tensor.dtype]) for tensor in step.program.inputs[1:]]
        self._replay, self._inputs = step.replay, [array, *late]
        self.late_input: Array | None = late[0] if late else None

    def resume(self) -> None:
        pass

    def results(self) -> list[Array]:
        return self._replay(self._inputs)

"""What every op declares, and how one is run or recorded."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from warpnet.core.background import give_way
from warpnet.core.operands import Operand
from warpnet.core.ops.cost import Cost, Meter
from warpnet.core.tap import TAP
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in
from warpnet.errors import InputError


class Spec(NamedTuple):
    """The shape and dtype of a result."""

    shape: Shape
    dtype: str


class Op:
    """An op is a frozen record of its arguments. Fusion is stated in them; a backend may use one kernel or several."""

    def check(self) -> list[Spec]:
        """Refuse bad arguments, and describe each result."""
        raise NotImplementedError

    def reads(self) -> list[Tensor]:
        """Every tensor among the arguments."""
        return _tensors_in(vars(self).values(), [])

    def writes(self) -> list[Tensor]:
        """The state that the op changes in place, such as a layer of a cache. Its results are not listed."""
        return []

    def cost(self, meter: Meter) -> Cost:
        """The least work that gives the live rows of the results."""
        raise NotImplementedError

    def live_rows(self, meter: Meter) -> int | None:
        """The live rows of the results, for an op that does not keep those of its input."""
        return meter.rows

    def run(self) -> Tensor:
        """The result of an op that has one."""
        (result,) = self.run_all()
        return result

    def run_all(self) -> list[Tensor]:
        """Execute the op or, if an input is being recorded, note it on that input's tape."""
        specs = self.check()
        inputs = self.reads()
        backend = inputs[0]._backend
        if any(tensor._backend is not backend for tensor in inputs):
            devices = " and ".join(sorted({tensor.device for tensor in inputs}))
            raise InputError(f"{type(self).__name__.lower()}: tensors are on {devices}; move them with .to(device=...)")
        tapes = [tensor._memory.tape for tensor in inputs if isinstance(tensor._memory, Symbol)]
        if not tapes:
            return backend.execute(self) if (tap := TAP.get()) is None else tap.execute(backend, self)
        tape = tapes[0]
        if not tape or any(other is not tape for other in tapes):
            raise InputError("a tensor recorded by warpnet.graph was used outside that call; return it instead")
        results = [stand_in(shape, dtype, backend, tape) for shape, dtype in specs]
        tape.append((self, results))
        give_way()
        return results


def _tensors_in(values: Iterable[Any], found: list[Tensor]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple):
            _tensors_in(value, found)
        elif isinstance(value, Operand):
            _tensors_in(vars(value).values(), found)
    return found

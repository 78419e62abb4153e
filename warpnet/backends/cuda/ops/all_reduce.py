"""Lowers `AllReduce` to a launch that names no kernel of ours. `runtime.link` hands it to NCCL."""

from dataclasses import dataclass

from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, Int64, Struct
from warpnet.backends.cuda.launch import Launch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.core.ops.all_reduce import AllReduce
from warpnet.core.tensor import Tensor

ALL_REDUCE = "all_reduce"


@dataclass(kw_only=True)
class AllReduceParams(Struct):
    """The arguments of one GPU's call."""

    source: FloatsIn
    out: FloatsOut
    count: Int64


@lowers(AllReduce)
def _all_reduce(lowering: Lowering, op: AllReduce, out: Tensor) -> None:
    lowering.emit(Launch(ALL_REDUCE, AllReduceParams(source=op.x, out=out, count=out.size)))

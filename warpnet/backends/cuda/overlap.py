"""Decides how far the kernels of a graph may overlap under dependent launch.

A kernel starts when the one before it signals, and later waits until that one has ended. Most kernels signal straight
after their own wait, so when a kernel starts, all but the one before it have ended. An *early* kernel signals as soon
as it starts, so a whole run of them may be under way together. Whatever a kernel reads before its wait must have been
written by one that has surely ended.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from warpnet.backends.cuda.interface.common import OverlapParams
from warpnet.backends.cuda.interface.gemm import GemmParams
from warpnet.backends.cuda.launch import Launch, is_constant
from warpnet.core.background import give_way
from warpnet.core.tensor import Tensor

_UPLOAD = -1  # the index of the kernel, ahead of the first launch, that may copy a program's inputs to the device
_NEVER = -2


def plan_overlap(
    launches: Sequence[Launch], state_writes: Mapping[int, Sequence[Tensor]], inputs: Iterable[Tensor], dependent: bool
) -> None:
    """Set each launch's `serial` and the flags in its params. `state_writes` is a `Lowering`'s."""
    writers = {_region(tensor): _UPLOAD for tensor in inputs}
    ended = _NEVER  # the last launch that has surely ended when the present one starts

    def last_writer(tensors: Iterable[Tensor]) -> int:
        return max((writers.get(_region(tensor), _NEVER) for tensor in tensors), default=_NEVER)

    for index, launch in enumerate(launches):
        give_way()
        if (writer := last_writer(launch.reads_early)) > ended:
            if writer == index - 1:
                launch.serial = True
            elif follower := _overlap_of(launches[writer + 1]):
                follower.early = False
            ended = writer
        prefetch = last_writer(launch.prefetches) <= ended
        if isinstance(launch.params, GemmParams):
            launch.params.weight_is_constant = prefetch and bool(launch.prefetches)
        if overlap := _overlap_of(launch):
            overlap.constants = prefetch
            overlap.early = dependent and index > 0
            overlap.dry_run &= dependent
        if not (overlap and overlap.early):
            ended = index - 1
        temporaries = (tensor for tensor in launch.outputs() if not is_constant(tensor))
        writers.update((_region(tensor), index) for tensor in (*temporaries, *state_writes.get(index, ())))


def _overlap_of(launch: Launch) -> OverlapParams | None:
    return getattr(launch.params, "overlap", None)


def _region(tensor: Tensor) -> Hashable:
    """A symbol counts as a whole. Pieces of state, such as the layers of a cache, are told apart by their starts."""
    return (tensor._memory, tensor._offset) if is_constant(tensor) else tensor._memory

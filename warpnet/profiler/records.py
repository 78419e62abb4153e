"""What a profile found, as plain numbers that hold no tensor. Times are seconds."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from warpnet.profiler.units import counted


@dataclass(frozen=True)
class Ceilings:
    """The best that WarpNet's own ops reached on a device."""

    device: str
    hardware: str
    flops_per_second: dict[str, float]
    """By the dtype of the arithmetic."""
    bytes_per_second: float
    launch_seconds: float
    """The time of a kernel with next to nothing to do."""


@dataclass(frozen=True)
class OpProfile:
    """An op that runs `count` times in its pass. Every other figure is of one run."""

    name: str
    shape: str
    dtype: str
    kernels: tuple[str, ...]
    count: int
    seconds: float
    flops: int
    bytes: int
    bound: str
    """"compute", "memory" or "launch"."""
    roofline_seconds: float
    """Its time if it ran at the ceiling of compute or of memory, whichever takes longer."""

    @property
    def intensity(self) -> float:
        """FLOPs for each byte."""
        return self.flops / max(self.bytes, 1)

    @property
    def roofline_share(self) -> float:
        """Its speed as a share of the roofline's. Data that is still in a cache can take this above 1."""
        return self.roofline_seconds / self.seconds

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for ops that do the same work in the same way."""
        return self.name, self.shape, self.dtype, self.kernels, self.flops, self.bytes

    def to_dict(self) -> dict[str, Any]:
        """Its fields and figures, as JSON holds them."""
        derived = {"kernels": list(self.kernels), "intensity": self.intensity, "roofline_share": self.roofline_share}
        return asdict(self) | derived


@dataclass(frozen=True)
class Pass:
    """The first of `calls` calls of one kind and about one size; or all of a device's eager ops."""

    kind: str
    """"forward pass", "prefill step", "decode step", "graph" or "eager ops"."""
    calls: int
    sequences: int | None
    tokens: int | None
    longest: int | None
    """The tokens of the longest sequence, cached ones included. These three are None outside a model."""
    graph_seconds: float | None
    """The whole pass, timed as one. Eager ops have none."""
    ceilings: Ceilings
    ops: tuple[OpProfile, ...]
    """In the order in which they run."""

    @property
    def title(self) -> str:
        """Its kind and size."""
        if self.sequences is None or self.tokens is None:
            return f"{self.kind.capitalize()}: {counted(sum(op.count for op in self.ops), 'op')}"
        sizes = f"{counted(self.tokens, 'token')} in {counted(self.sequences, 'sequence')}"
        return f"{self.kind.capitalize()}: {sizes}" + (f", context {self.longest:,}" if "step" in self.kind else "")

    @cached_property
    def rows(self) -> tuple[OpProfile, ...]:
        """The ops, with those that are alike as one of their mean time. The most time in all comes first."""
        groups = defaultdict(list)
        for op in self.ops:
            groups[op.key].append(op)
        rows = []
        for ops in groups.values():
            count = sum(op.count for op in ops)
            rows.append(replace(ops[0], count=count, seconds=sum(op.count * op.seconds for op in ops) / count))
        return tuple(sorted(rows, key=lambda row: -row.count * row.seconds))

    @cached_property
    def op_seconds(self) -> float:
        """The sum of the ops' times."""
        return sum(op.count * op.seconds for op in self.ops)

    @property
    def seconds(self) -> float:
        """`graph_seconds`, or else `op_seconds`."""
        return self.graph_seconds or self.op_seconds

    @property
    def flops(self) -> int:
        """Those of all its ops."""
        return sum(op.count * op.flops for op in self.ops)

    @property
    def bytes(self) -> int:
        """Those of all its ops."""
        return sum(op.count * op.bytes for op in self.ops)

    @property
    def dtype(self) -> str:
        """The dtype of most of its FLOPs."""
        flops: Counter[str] = Counter()
        for op in self.ops:
            flops[op.dtype] += op.count * op.flops
        return flops.most_common(1)[0][0]

    @property
    def flop_utilisation(self) -> float:
        """Its FLOP/s as a share of the ceiling for `dtype`."""
        return self.flops / self.seconds / self.ceilings.flops_per_second[self.dtype]

    @property
    def bandwidth_utilisation(self) -> float:
        """Its bytes/s as a share of the ceiling."""
        return self.bytes / self.seconds / self.ceilings.bytes_per_second

    def to_dict(self) -> dict[str, Any]:
        """Its fields and figures, as JSON holds them."""
        names = "title", "kind", "calls", "sequences", "tokens", "longest", "dtype", "graph_seconds", "op_seconds"
        names_of_work = "flops", "bytes", "flop_utilisation", "bandwidth_utilisation"
        return {
            **{name: getattr(self, name) for name in (*names, *names_of_work)},
            "ceilings": asdict(self.ceilings),
            "rows": [row.to_dict() for row in self.rows],
            "ops": [op.to_dict() for op in self.ops],
        }

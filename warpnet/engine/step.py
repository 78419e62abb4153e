"""One step of a decoder: what each sequence brings, the shape of the whole, and its inputs as one int32 array.

Packing runs once for each generated token, so it works on `array.array`, whose calls cost a fraction of NumPy's.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from warpnet.core.batch import round_up
from warpnet.core.dtypes import Array
from warpnet.core.operands import STARTS, Sequences
from warpnet.core.ops.sample import Biases, Outputs
from warpnet.core.paging import SHORT_PAGES, BlockTable
from warpnet.core.recurrence import SLOT_COLUMNS, Slots
from warpnet.core.sampling import BIAS_COLUMNS, DRAW, PARAMETER_COLUMNS, SKIP, Sampling
from warpnet.core.tensor import Tensor

LONE_TOKENS = (16, 32, 64, 128, 192, 256, 384, 512)  # a lone prompt's buckets, few enough to compile at the start
_MIXED_SEQUENCES = (1, 8, 32, 128)  # and then each power of two


class Entry(NamedTuple):
    """What one sequence brings to a step. A step lists its decodes before its chunks."""

    length: int
    """Its tokens so far, with those of this step but without drafts."""
    pages: "Sequence[array[int]]"
    """Equally many for each group of the cache. They reach one place past the length and any drafts."""
    sampling: Sampling = Sampling()
    position_offset: int = 0
    previous: int = -1
    """Its index in the step before, if that had drafts and has not been collected; see `ops.Rewind`."""
    ids: Sequence[int] = ()
    """A chunk's tokens. A decode has none: the device knows its last token."""
    targets: Sequence[int] = (DRAW,)
    """What follows each of its last few rows, which are those that get logits."""
    slots: Slots | None = None
    """In a model with recurrent layers."""
    encoded: int = -1
    """As `Request`'s."""


class StepShape(NamedTuple):
    """All that a step's program depends on. Its sizes are capacities."""

    sequences: int
    pages: int
    tokens: int = 0
    """The rows of a mixed step; 0 for a step of nothing but decodes."""
    drafts: int = 0
    """For each sequence, in a step of nothing but decodes."""
    rewinds: bool = False
    biases: int = 0
    """Not 0 if any sequence has biases or a presence or frequency penalty."""
    logprobs: bool = False
    masked: bool = False
    long: bool = False
    """Whether any sequence has over `SHORT_PAGES` pages. The bucket then has room for more than that for each."""
    recurrent: bool = False
    """Whether its entries have slots."""
    encoded: bool = False
    """Whether they attend to encoded audio."""

    @property
    def rows(self) -> int:
        """Those that pass through the network."""
        return self.tokens or self.sequences * (1 + self.drafts)

    def holds(self, other: "StepShape") -> bool:
        """Whether a step of shape `other` can be packed in this one."""
        kinds_agree = self.drafts == other.drafts and (self.tokens == 0 or self.tokens >= other.rows)
        return kinds_agree and all(own >= needed for own, needed in zip(self, other, strict=True))

    def bucket(self) -> "StepShape":
        """The shape, one of a few, whose graph serves this one."""
        count, tokens = self.sequences, self.tokens
        if tokens:
            sizes = LONE_TOKENS if count == 1 else LONE_TOKENS[:4]
            tokens = next((size for size in sizes if size >= tokens), round_up(tokens, 64))
            count = next((size for size in _MIXED_SEQUENCES if size >= count), _power_of_two(count))
        elif count <= 8:
            count = _power_of_two(count)
        else:
            count += -count % (8 if count <= 64 else 16 if count <= 256 else 32)
        pages = _power_of_eight(self.pages, count * SHORT_PAGES * (8 if tokens or self.long else 1))
        biases = self.biases and _power_of_eight(self.biases, 512)
        return self._replace(
            sequences=count, pages=pages, tokens=tokens, biases=biases, long=pages > count * SHORT_PAGES
        )


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _power_of_eight(count: int, unit: int) -> int:
    while unit < count:
        unit *= 8
    return unit


def shape_of(entries: Sequence[Entry], drafts: int = 0) -> StepShape:
    """The least shape that holds these entries."""
    _, pages, samplings, _, previous, ids, targets, slots, encoded = zip(*entries, strict=True)
    count, tokens = len(entries), 0
    if ids[-1]:
        count, tokens = max(count, sum(map(len, targets))), sum(len(own) or 1 for own in ids)
    rewinds = drafts > 0 or max(previous) >= 0
    sizes = [len(own[0]) for own in pages]
    long, attends = max(sizes) > SHORT_PAGES, encoded[0] >= 0
    shape = StepShape(count, sum(sizes), tokens, drafts, rewinds, long=long, recurrent=bool(slots[0]), encoded=attends)
    if special := [sampling for sampling in samplings if not sampling.is_plain]:
        return shape._replace(
            biases=sum(len(sampling.biases) or sampling.adjusts for sampling in special),
            logprobs=any(sampling.top_logprobs is not None for sampling in special),
            masked=any(sampling.masked for sampling in special),
        )
    return shape


@lru_cache(maxsize=1024)
def _layout(shape: StepShape, groups: int) -> tuple[dict[str, slice], int]:
    """Where each named input lies, starting on 16 bytes; and the size of all."""
    count = shape.sequences
    sizes = {
        "lengths": count,
        "first_pages": count,
        "positions": shape.tokens or count,
        "parameters": count * PARAMETER_COLUMNS,
        **{f"pages {group}": shape.pages for group in range(groups)},
    }
    if shape.tokens:
        sizes |= {"ids": shape.tokens, "table": STARTS + count + 1, "decodes": 1, "outputs": count, "targets": count}
    if shape.rewinds:
        sizes["previous"] = count
    if shape.encoded:
        sizes["encoded"] = count
    if shape.recurrent:
        sizes["slots"] = count * SLOT_COLUMNS
    if shape.biases:
        sizes |= {"bias starts": count + 1, "biases": shape.biases * BIAS_COLUMNS}
    starts = [0, *accumulate(size + -size % 4 for size in sizes.values())]
    spans = {name: slice(start, start + size) for (name, size), start in zip(sizes.items(), starts, strict=False)}
    return spans, starts[-1]


def packed_size(shape: StepShape, groups: int) -> int:
    """The length of the array that `pack` gives."""
    return _layout(shape, groups)[1]


def pack(entries: Sequence[Entry], shape: StepShape) -> Array:
    """The inputs of a step, in a `shape` that holds it. Padding is zeros."""
    lengths, pages, samplings, offsets, previous, _, _, slots, encoded = zip(*entries, strict=True)
    groups = len(pages[0])
    parts = {
        "lengths": array("i", lengths),
        "first_pages": array("i", accumulate([len(own[0]) for own in pages[:-1]], initial=0)),
        "parameters": array("i", b"".join([sampling.row for sampling in samplings])),
    }
    for group in range(groups):
        parts[f"pages {group}"] = array("i", b"".join([own[group] for own in pages]))
    if shape.tokens:
        parts |= _mixed_parts(entries, shape.sequences)
    else:
        parts["positions"] = array("i", [length + offset - 1 for length, offset in zip(lengths, offsets, strict=True)])
    if shape.rewinds:
        parts["previous"] = array("i", previous)
    if shape.encoded:
        parts["encoded"] = array("i", encoded)
    if shape.recurrent:
        parts["slots"] = array("i", chain.from_iterable([own.row for own in slots]))
    if shape.biases:
        parts["bias starts"] = array("i", accumulate([len(sampling.biases) for sampling in samplings], initial=0))
        parts["biases"] = array("i", b"".join([sampling.bias_rows for sampling in samplings]))
    spans, size = _layout(shape, groups)
    packed = array("i", bytes(4 * size))
    for name, part in parts.items():
        start = spans[name].start
        packed[start : start + len(part)] = part
    return np.frombuffer(packed, np.int32)


def _mixed_parts(entries: Sequence[Entry], capacity: int) -> "dict[str, array[int]]":
    ids: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    targets: list[int] = []
    starts, longest, decodes = [0], 1, 0
    for entry in entries:
        end = entry.length + entry.position_offset
        if count := len(entry.ids):
            ids += entry.ids
            positions += range(end - count, end)
            longest = max(longest, count)
        else:
            ids.append(-1)
            positions.append(end - 1)
            decodes += 1
        starts.append(len(ids))
        outputs += range(len(ids) - len(entry.targets), len(ids))
        targets += entry.targets
    targets += [SKIP] * (capacity - len(targets))
    table = [len(entries), longest, 0, *starts]
    lists = {"ids": ids, "positions": positions, "table": table, "outputs": outputs, "targets": targets}
    return {"decodes": array("i", [decodes])} | {name: array("i", values) for name, values in lists.items()}


class StepInputs(NamedTuple):
    """Views of the parts of a packed step. Those that its shape lacks are None."""

    tables: list[BlockTable]
    """One for each group of the cache."""
    positions: Tensor
    parameters: Tensor
    ids: Tensor | None
    outputs: Outputs | None
    previous: Tensor | None
    biases: Biases | None
    slots: Tensor | None
    encoded: Tensor | None


def unpack(shape: StepShape, groups: int, packed: Tensor) -> StepInputs:
    """The parts of an array made by `pack`."""
    parts = {name: packed.rows(span.start, span.stop) for name, span in _layout(shape, groups)[0].items()}
    sequences = Sequences(shape.sequences, parts.get("table"))
    decodes = parts.get("decodes") if shape.sequences > 1 else None  # a lone sequence may as well count as a chunk
    return StepInputs(
        [
            BlockTable(sequences, parts["lengths"], parts["first_pages"], parts[f"pages {group}"], decodes)
            for group in range(groups)
        ],
        parts["positions"],
        parts["parameters"].reshape(shape.sequences, PARAMETER_COLUMNS),
        parts.get("ids"),
        Outputs(parts["outputs"], parts["targets"]) if shape.tokens else None,
        parts.get("previous"),
        Biases(parts["bias starts"], parts["biases"].reshape(-1, BIAS_COLUMNS)) if shape.biases else None,
        parts["slots"].reshape(-1, SLOT_COLUMNS) if shape.recurrent else None,
        parts.get("encoded"),
    )

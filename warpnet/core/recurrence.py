"""The state of a decoder's recurrent layers, which takes the same room however long a sequence is.

A running sequence has one *slot*, which holds a float32 *record* for each value head of each layer:

| Part | Shape | Holds |
|---|---|---|
| matrix | `[size, key_size]` | The head's memory of the tokens before the *settled* place |
| inputs | `[taps - 1 + drafts, channels]` | What the head was given, from `taps - 1` places before the settled one on |
| place | `[1]` | The settled place |

A token cannot be taken out of the matrix again, so drafts are not put into it. Only their inputs are noted, and the
next step begins by going through those that were accepted.
"""

from dataclasses import dataclass
from typing import NamedTuple

from warpnet.core.operands import Operand
from warpnet.core.tensor import Tensor

MAX_DELTA_SIZE, MAX_TAPS = 128, 4
SNAPSHOTS = 2
"""The most that one sequence takes in a step."""
OWN_SLOT, SOURCE_SLOT, FIRST_SNAPSHOT = range(3)
SLOT_COLUMNS = FIRST_SNAPSHOT + 2 * SNAPSHOTS


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a gated DeltaNet: `count` value heads share `key_count` heads of queries and keys."""

    count: int
    key_count: int
    size: int
    key_size: int
    taps: int
    """The length of the convolution."""
    tiled: bool = False
    """Value heads take the key heads in turn, as in GGUF. Otherwise neighbours share one."""

    @property
    def convolved(self) -> int:
        """The columns of the queries, keys and values."""
        return 2 * self.key_count * self.key_size + self.count * self.size

    @property
    def channels(self) -> int:
        """The inputs of one value head: its query, key and value, then `b` and `a`."""
        return 2 * self.key_size + self.size + 2

    def record_size(self, drafts: int) -> int:
        """The floats in a record that has room for this many drafts. Records start on 128 bytes."""
        size = self.size * self.key_size + (self.taps - 1 + drafts) * self.channels + 1
        return size + -size % 32


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """What one recurrent layer keeps between steps. `dtype` is the model's."""

    heads: DeltaHeads
    dtype: str


class Slots(NamedTuple):
    """The slots that one sequence uses in a step."""

    own: int
    """Gets the state that the step ends with."""
    source: int
    """Has the state that it starts from: its own, or a snapshot. A sequence that starts at place 0 reads none."""
    snapshots: tuple[tuple[int, int], ...] = ()
    """Places at the ends of pages that its rows reach, each with the slot that gets the state there."""

    @property
    def row(self) -> tuple[int, ...]:
        """`SLOT_COLUMNS` numbers. A snapshot's place of 0 stands for none."""
        numbers = sum(self.snapshots, (self.own, self.source))
        return numbers + (0,) * (SLOT_COLUMNS - len(numbers))


@dataclass(frozen=True)
class SlotState(Operand):
    """One recurrent layer's state for the sequences of a step. No slot is written by one and used by another."""

    pool: Tensor  # float32 [slots, layers, heads.count, heads.record_size(most_drafts)]
    layer: int
    most_drafts: int
    lengths: Tensor  # as a block table's
    slots: Tensor  # int32 [sequences, SLOT_COLUMNS]: each sequence's `Slots.row`
    drafts: int = 0
    """This many places at the end of each sequence hold drafts."""

    @property
    def first_slot(self) -> Tensor:
        """The layer's part of slot 0, which also names the layer among what ops write."""
        return self.pool.reshape(-1, *self.pool.shape[2:]).rows(self.layer, self.layer + 1)

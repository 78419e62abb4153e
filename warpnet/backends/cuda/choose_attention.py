"""Picks an attention kernel: list the tiles that can run a problem, and take the cheapest."""

from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.gemm_plans import ceil_div
from warpnet.backends.cuda.settings import Target


class Attend(NamedTuple):
    """A problem. For a packed batch, `sequences` is a capacity and the lengths are typical ones."""

    sequences: int
    queries: int
    keys: int
    heads: int
    size: int
    dtype: str
    causal: bool = False
    window: int = 0
    biased: bool = False  # a relative bias, or a scale that is not positive
    aligned: bool = True  # every head starts on 16 bytes
    paged: bool = False  # the keys and values are in a decoder's cache


class AttentionTile(NamedTuple):
    """A compiled kernel, which takes `queries` queries against `keys` keys at a time, for heads of up to `size`."""

    family: str
    size: int
    queries: int
    keys: int
    blocks_per_sm: int
    paged: bool = False

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"attention_{self.family}{self.size}_{self.queries}x{self.keys}" + "_paged" * self.paged


TILES = tuple(
    AttentionTile(*fields)
    for fields in (
        ("wgmma", 32, 64, 64, 3),
        ("wgmma", 32, 64, 128, 2),
        ("wgmma", 32, 192, 128, 1),
        ("wgmma", 64, 64, 64, 3),
        ("wgmma", 64, 64, 128, 2),
        ("wgmma", 64, 128, 128, 1),
        ("wgmma", 64, 192, 128, 1),
        ("wgmma", 64, 128, 208, 1),
        ("wgmma", 96, 128, 128, 1),
        ("wgmma", 128, 64, 64, 2),
        ("wgmma", 128, 128, 128, 1),
        ("mma", 32, 64, 64, 4),
        ("mma", 64, 64, 64, 3),
        ("mma", 64, 128, 64, 2),
        ("mma", 96, 64, 64, 2),
        ("mma", 128, 64, 64, 2),
        ("biased", 64, 64, 64, 3),
        ("unaligned", 32, 64, 64, 3),
        ("unaligned", 128, 64, 32, 2),
        ("simt", 128, 16, 32, 4),
        ("wgmma", 64, 64, 64, 3, True),
        ("wgmma", 64, 128, 128, 1, True),
        ("wgmma", 96, 128, 128, 1, True),
        ("wgmma", 128, 64, 64, 2, True),
        ("wgmma", 128, 128, 128, 1, True),
        ("mma", 64, 64, 64, 3, True),
        ("mma", 128, 64, 64, 2, True),
        ("unaligned", 128, 64, 32, 2, True),
        ("simt", 128, 16, 32, 4, True),
    )
)


def attention_tiles(problem: Attend, target: Target) -> list[AttentionTile]:
    """Every tile that gives the right answer."""
    plain = problem.aligned and not problem.biased
    usable = {
        "wgmma": plain and target.hopper and problem.keys > 0,
        "mma": plain,
        "biased": problem.aligned,
        "unaligned": True,
    }
    if problem.dtype == "float32":
        usable = {"simt": True}
    return [
        tile for tile in TILES if usable.get(tile.family) and tile.size >= problem.size and tile.paged == problem.paged
    ]


def _cost(tile: AttentionTile, problem: Attend, target: Target) -> float:
    tiles = problem.sequences * problem.heads * ceil_div(problem.queries, tile.queries)
    steps = ceil_div(problem.keys, tile.keys) + 0.6  # a tile's start and end cost part of a step
    if problem.causal:  # tiles differ in length, so they even out, but for some tail
        mean = steps - max(problem.queries - tile.queries, 0) / (2 * tile.keys)
        busiest = max(tiles / target.multiprocessors * mean + 0.2 * steps, steps)
    else:
        busiest = ceil_div(tiles, target.multiprocessors) * steps
    rate = {"wgmma": 1, "mma": 1.7}.get(tile.family, 4) * {64: 1.1, 192: 0.85}.get(tile.queries, 1)
    return busiest * tile.queries * (tile.keys + 6) * (tile.size + 40) * rate


@lru_cache(maxsize=4096)
def choose_attention(problem: Attend, target: Target) -> AttentionTile:
    """The tile that should be fastest."""
    return min(attention_tiles(problem, target), key=lambda tile: _cost(tile, problem, target))


def attention_blocks(tile: AttentionTile, problem: Attend, target: Target) -> int:
    """The grid's size. Any size is right, since blocks walk on until no tile is left."""
    tiles = problem.sequences * problem.heads * ceil_div(problem.queries, tile.queries)
    return min(tiles, tile.blocks_per_sm * target.multiprocessors if tile.family == "wgmma" else 1 << 30)

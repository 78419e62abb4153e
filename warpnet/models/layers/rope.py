"""Rotary positions: a config's settings as the frequencies of a table of cosines and sines.

Frequencies are rounded to float32 at each step, as they were when the model was trained.
"""

import math
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core.dtypes import Array
from warpnet.core.operands import rotary_rows

MAX_POSITIONS = 1 << 20  # no stored tensor bounds the context, and a GPU's table grows with it

_ORIGINAL = "original_max_position_embeddings"
_BLOCK_ROWS = 4096
# Each `rope_type` that is allowed, and the one that it means.
_TYPES = {kind: kind for kind in ("default", "linear", "llama3", "longrope", "yarn")}
_PHI_TYPES = {"default": "default", **dict.fromkeys(("longrope", "su", "yarn"), "longrope")}


class Rope(NamedTuple):
    """What a rotary table is computed from, and the longest sequence that it serves."""

    long_speeds: Array
    max_tokens: int
    gain: float = 1.0
    short_tokens: int = 0
    """LongRoPE: sequences up to this length use as many first rows, and longer ones the rows after those."""
    short_speeds: Array | None = None

    @property
    def speeds(self) -> Array:
        """As `Angles` has them."""
        return np.stack([self.long_speeds if self.short_speeds is None else self.short_speeds, self.long_speeds])

    @property
    def rows(self) -> int:
        """Those of the table."""
        return self.short_tokens + self.max_tokens

    def table(self) -> Array:
        """Rows of cosines, then sines, times `gain`."""
        speeds = self.speeds
        out = np.empty((self.rows, speeds.size), np.float32)
        for start in range(0, self.rows, _BLOCK_ROWS):
            rows = np.arange(start, min(start + _BLOCK_ROWS, self.rows))
            out[start : start + len(rows)] = rotary_rows(rows, speeds, self.short_tokens, self.gain)
        return out


def frequencies(theta: float, width: int) -> Array:
    """The radians that each pair of `width` elements turns by from one position to the next, before any scaling."""
    return 1 / _periods(theta, width)


def read(
    config: Config,
    head_size: int,
    max_tokens: int,
    default_theta: float = 10_000.0,
    *,
    phi: bool,
    rotated: float | None = None,
) -> Rope:
    """Reads either layout of the settings.

    Only `phi` may rotate part of a head, and a family whose default part is `rotated`: transformers ignores that
    setting in the others. The latter may also share pairs among an image's axes, which changes nothing for text.
    """
    scaling = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")
    for key, value in scaling.values.items():
        if isinstance(value, dict) or key in ("long_mscale", "short_mscale", *(() if rotated else ["mrope_section"])):
            raise scaling.unsupported(key, "it needs one plain set of rotary settings for all layers")
    kinds = _PHI_TYPES if phi else _TYPES
    kind = kinds[scaling.choice("rope_type" if "rope_type" in scaling else "type", kinds, "default")]
    holder = scaling if "rope_theta" in scaling else config
    if (theta := holder.positive("rope_theta", default_theta)) <= 1:
        raise holder.invalid("rope_theta", "above 1")
    holder = scaling if "partial_rotary_factor" in scaling else config
    fraction = holder.positive("partial_rotary_factor", rotated or 1.0)
    if fraction != 1 and not (phi or rotated):
        raise holder.unsupported("partial_rotary_factor", "this family rotates whole heads")
    width = int(head_size * fraction)
    if width % 2 or not 0 < width <= head_size:
        raise holder.invalid("partial_rotary_factor", f"such that an even number of a head's {head_size} elements turn")

    speeds, gain = frequencies(theta, width), 1.0
    holder = config if _ORIGINAL in config or phi else scaling
    original = holder.integer(_ORIGINAL, 4096 if phi else max(max_tokens, 2), minimum=2, maximum=MAX_POSITIONS)
    if kind == "linear":
        speeds = speeds / _factor(scaling)
    elif kind == "llama3":
        speeds = _llama3(scaling, speeds, original)
    elif kind == "yarn":
        factor = _factor(scaling, max_tokens / original)
        speeds, gain = _yarn(scaling, theta, width, original, factor), _yarn_gain(scaling, factor)
        max_tokens = min(max(max_tokens, int(original * factor)), MAX_POSITIONS)
    elif kind == "longrope":
        return _longrope(scaling, _periods(theta, width), original, max_tokens)
    return Rope(speeds, max_tokens, gain)


def _periods(theta: float, width: int) -> Array:
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    return (theta ** exponents.astype(np.float64)).astype(np.float32)


def _factor(scaling: Config, default: float | None = None) -> float:
    if (factor := scaling.positive("factor", default)) < 1:
        raise scaling.invalid("factor", "at least 1")
    return factor


def _llama3(scaling: Config, speeds: Array, original: int) -> Array:
    """Pairs that turned few times in the original context slow down, those that turned often do not."""
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    if high <= low:
        raise scaling.invalid("high_freq_factor", f"above low_freq_factor, {low}")
    kept = ((original / (2 * math.pi / speeds) - low) / (high - low)).clip(0, 1)
    blended: Array = (1 - kept) * speeds / _factor(scaling) + kept * speeds
    return blended


def _yarn(scaling: Config, theta: float, width: int, original: int, factor: float) -> Array:
    """As Llama 3's, but the blend is linear in a pair's index."""
    low, high = (
        width * math.log(original / (scaling.positive(key, turns) * 2 * math.pi)) / (2 * math.log(theta))
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    kept = 1 - ((np.arange(width // 2, dtype=np.float32) - low) / (high - low or 0.001)).clip(0, 1)
    periods = _periods(theta, width)
    blended: Array = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return blended


def _yarn_gain(scaling: Config, factor: float) -> float:
    growth, scales = 0.1 * math.log(factor), [scaling.number(key, 0) for key in ("mscale", "mscale_all_dim")]
    default = (1 + growth * scales[0]) / (1 + growth * scales[1]) if all(scales) else 1 + growth
    return scaling.positive("attention_factor", default)


def _longrope(scaling: Config, periods: Array, original: int, max_tokens: int) -> Rope:
    factor = max(scaling.positive("factor", max_tokens / original), 1)
    gain = scaling.positive("attention_factor", math.sqrt(1 + math.log(factor) / math.log(original)))
    short, long = (
        1 / (np.array(scaling.positives(key, len(periods)), np.float32) * periods)
        for key in ("short_factor", "long_factor")
    )
    if max_tokens <= original:
        return Rope(short, max_tokens, gain)
    return Rope(long, max_tokens, gain, original, short)

"""Texts of mixed length, drawn from the English words of the manual that ships with Python."""

import re
from pydoc_data.topics import topics

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_MEAN_WORDS = 39  # about 48 tokens of MODEL
_SPREAD = 0.7
_MOST_WORDS = 180  # within MODEL's 256 tokens


def texts(count: int) -> list[str]:
    """`count` texts of log-normal length, the same on every call. Words are as frequent as in the manual."""
    words = re.findall(r"(?<!\S)[A-Za-z]+[,.]?(?!\S)", " ".join(topics.values()))
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(_MEAN_WORDS) - _SPREAD**2 / 2, _SPREAD, count).round().clip(3, _MOST_WORDS)
    return [" ".join(words[i] for i in random.integers(len(words), size=int(length)).tolist()) for length in lengths]


def typical(texts: list[str]) -> int:
    """The index of a text of median length."""
    return sorted(range(len(texts)), key=lambda index: len(texts[index]))[len(texts) // 2]

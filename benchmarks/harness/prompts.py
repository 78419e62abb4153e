"""Random prompts that no prefix cache can help with."""

import numpy as np


class Prompts:
    """A seeded supply of token ids. Every prompt starts with another token, so no two share a prefix."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._random = np.random.default_rng(0)
        self._first_tokens = self._random.permutation(vocabulary).tolist()

    def one(self, length: int) -> list[int]:
        """The next prompt."""
        if not self._first_tokens:
            raise ValueError(f"a vocabulary of {self._vocabulary:,} tokens cannot start any more distinct prompts")
        return [self._first_tokens.pop(), *self._random.integers(self._vocabulary, size=length - 1).tolist()]

    def batch(self, count: int, length: int) -> list[list[int]]:
        """The next `count` prompts."""
        return [self.one(length) for _ in range(count)]

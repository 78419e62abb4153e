"""Text to token ids, the same on tokenizers 0.2x and 1.x.

The library neither pads nor truncates here. Its settings never change after loading, so threads share one tokenizer;
and cutting afterwards tells which inputs were too long, and spares 0.2x from building every overflowing piece.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError, InputError
from warpnet.tasks.faults import blame

Text = str | tuple[str, str]

_PROBE = "a 1 the"  # any text that gives at least one ordinary token
_LONG = 2000  # characters; 0.2x holds the GIL while it encodes one text, but not a list


class Encoding(Protocol):
    """One input's tokens. The library builds a new list each time that either is read."""

    @property
    def ids(self) -> list[int]: ...

    @property
    def type_ids(self) -> list[int]: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class _Cut:
    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class Encoded(NamedTuple):
    """Inputs as tokens, and how many of them were cut."""

    rows: list[Encoding]
    lengths: list[int]
    cut: int


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, which it takes over. Errors name `file` as its origin."""

    def __init__(self, source: Any, file: str = "tokenizer.json", *, cut_left: bool = False) -> None:
        if hasattr(source, "compile"):
            source.padding = source.truncation = None
            source = source.compile()
        else:
            source.no_padding()
            source.no_truncation()
        self._source, self._file = source, file
        # 0.2x is faster without offsets, but then loses token types unless the post-processor sets them.
        fast, pair = getattr(source, "encode_batch_fast", source.encode_batch), [(_PROBE, _PROBE)]
        keeps_types = fast(pair)[0].type_ids == source.encode_batch(pair)[0].type_ids
        self._encode_many = fast if keeps_types else source.encode_batch
        self._cut_left = cut_left
        self._single = self._special_runs("", [_PROBE])
        self._pair = self._special_runs(("", ""), [(_PROBE, ""), ("", _PROBE)])
        self.most_special_tokens = max(sum(self._single), sum(self._pair))

    def encode(self, texts: Sequence[Text], max_length: int, first_index: int = 0) -> Encoded:
        """The tokens of texts or pairs, with special tokens. Errors count inputs from `first_index`."""
        try:
            alone = len(texts) == 1 and isinstance(texts[0], str) and len(texts[0]) < _LONG
            rows = [self._source.encode(texts[0])] if alone else self._encode_many(texts)
        except BaseException as error:
            self._refuse(error, texts, first_index)
        lengths = list(map(len, rows))
        if 0 in lengths:
            raise blame(InputError, first_index + lengths.index(0), "has no tokens; leave out empty texts")
        if max(lengths) <= max_length:
            return Encoded(rows, lengths, 0)
        too_long = [index for index, length in enumerate(lengths) if length > max_length]
        sizes = self._first_sizes([texts[index] for index in too_long])
        for index in too_long:
            text = texts[index]
            rows[index] = self._cut(rows[index], None if isinstance(text, str) else sizes[text[0]], max_length)
            lengths[index] = max_length
        return Encoded(rows, lengths, len(too_long))

    def ids(self, text: str, *, special_tokens: bool, index: int = 0) -> list[int]:
        """All the tokens of input `index`, with those that the post-processor adds if `special_tokens`."""
        try:
            if len(text) < _LONG:
                ids: list[int] = self._source.encode(text, add_special_tokens=special_tokens).ids
            else:
                ids = self._encode_many([text], add_special_tokens=special_tokens)[0].ids
        except BaseException as error:
            self._refuse(error, [text], index)
        return ids

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, without special tokens and those that the vocabulary lacks."""
        try:
            text: str = self._source.decode(ids, skip_special_tokens=True)
        except BaseException as error:
            if not is_library_failure(error):
                raise
            raise CheckpointError(self._damaged(f"decode the tokens {ids!s:.60}", error)) from error
        return text

    def token_id(self, token: str) -> int | None:
        """The id of a token, if the vocabulary has it."""
        index: int | None = self._source.token_to_id(token)
        return index

    def prompt_length(self, prompt: str, max_length: int) -> int:
        """How many leading tokens of a prompted text are special or the prompt's."""
        return self.encode([prompt], max_length).lengths[0] - self._single[-1]

    def _special_runs(self, empty: Text, probes: list[Text]) -> list[int]:
        """The number of special tokens before each text of an input, and after the last."""
        bare, *filled = (row.ids for row in self._encode_many([empty, *probes]))
        places = [next((i for i, token in enumerate(bare) if token != ids[i]), len(bare)) for ids in filled]
        return [stop - start for start, stop in zip([0, *places], [*places, len(bare)], strict=True)]

    def _first_sizes(self, texts: list[Text]) -> dict[str, int]:
        """The token count of the first text of each pair."""
        firsts = list({text[0] for text in texts if not isinstance(text, str)})
        return dict(zip(firsts, map(len, self._encode_many(firsts, add_special_tokens=False)), strict=True))

    def _cut(self, row: Encoding, first_size: int | None, max_length: int) -> _Cut:
        specials = self._single if first_size is None else self._pair
        total, room = len(row) - sum(specials), max_length - sum(specials)
        sizes = [total] if first_size is None else [first_size, total - first_size]
        kept = [room] if first_size is None else _longest_first(sizes[0], sizes[1], room)
        ids, types, start = row.ids, row.type_ids, 0
        for special, size, keep in zip(specials, sizes, kept, strict=False):
            start += special
            surplus = slice(start, start + size - keep) if self._cut_left else slice(start + keep, start + size)
            del ids[surplus], types[surplus]
            start += keep
        return _Cut(ids, types)

    def _refuse(self, failure: BaseException, texts: Sequence[Text], first_index: int) -> NoReturn:
        """Blame the first of `texts` that fails alone, unless `failure` is not the library's."""
        if not is_library_failure(failure):
            raise failure
        for index, text in enumerate(texts, first_index):
            try:
                "".join(text).encode()
                self._encode_many([text])
            except UnicodeEncodeError as error:
                reason = f"holds the lone surrogate {error.object[error.start]!a}, which is not text; remove it"
                raise blame(InputError, index, reason) from None
            except BaseException as error:
                if not is_library_failure(error):
                    raise
                if isinstance(error, Exception):  # as for a word that the vocabulary cannot spell
                    raise blame(InputError, index, f"cannot be tokenised with {self._file}: {error}") from error
                raise blame(CheckpointError, index, f"has no tokens: {self._damaged('encode it', error)}") from error
        raise CheckpointError(self._damaged("encode the inputs", failure)) from failure

    def _damaged(self, task: str, error: BaseException) -> str:
        return f"the settings in {self._file} fail to {task} ({error!s:.200}); repair the file or download it again"


def is_library_failure(error: BaseException) -> bool:
    """Whether `tokenizers` refused or panicked. A panic's class derives from BaseException, and cannot be imported."""
    return type(error).__name__ == "PanicException" or (
        isinstance(error, Exception) and not isinstance(error, MemoryError)
    )


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """Share `room` by shortening the longer text. An odd token goes to the longer one, or in a tie to the second."""
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


def join(rows: Sequence[Encoding], with_types: bool) -> tuple[Array, Array | None]:
    """The rows' ids end to end, and their token types. `array.fromlist` is twice as fast as NumPy at reading ints."""
    ids, types = array("I"), array("I")
    for row in rows:
        ids.fromlist(row.ids)
    if not with_types:
        return np.frombuffer(ids, np.uint32), None
    for row in rows:
        types.fromlist(row.type_ids)
    return np.frombuffer(ids, np.uint32), np.frombuffer(types, np.uint32)

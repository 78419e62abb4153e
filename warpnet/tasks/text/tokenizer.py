"""Text to token ids, the same on tokenizers 0.2x and 1.x.

The library neither pads, truncates nor joins pairs here. Its settings never change after loading, so threads share one
tokenizer. Cutting afterwards tells which inputs were too long, and joining afterwards tokenises a query only once.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError, InputError, UnsupportedError
from warpnet.tasks.faults import blame
from warpnet.tasks.text.long_texts import LongTexts, count_tokens

Text = str | tuple[str, str]

_PROBE = "a 1 the"  # a text that gives at least one ordinary token
_LONG = 2000  # characters; 0.2x holds the GIL while it encodes one text, but not a list


class Spelling(NamedTuple):
    """How the vocabulary's tokens relate to a text, as tokenizer.json has it."""

    normalizer: dict[str, Any] | None = None
    byte_level: bool = False
    prefix: str = ""
    """Marks a token that continues a word."""
    suffix: str = ""
    """Marks one that ends a word."""
    unknown: str | int | None = None
    """The token, or the id, that stands for text which the vocabulary cannot spell."""
    space: str = " "
    """What a token has for a space, such as SentencePiece's "▁"."""


class TokenizerOptions(NamedTuple):
    """What transformers keeps beside a `tokenizers.Tokenizer`."""

    special_tokens: Mapping[str, str] = {}
    """By name, such as `eos_token`."""
    cut_left: bool = False
    gives_token_types: bool = False
    cleans_up_spaces: bool = False
    added_tokens: tuple[str, ...] = ()
    settings: Config = Config({}, "tokenizer_config.json")
    """That file, which may also say how replies are parsed."""
    spelling: Spelling = Spelling()


class Tokens(Protocol):
    """One text's tokens. The library builds a new list each time that `ids` is read."""

    @property
    def ids(self) -> list[int]: ...

    def __len__(self) -> int: ...


class Encoding(Tokens, Protocol):
    """One input's tokens, with the special ones."""

    @property
    def type_ids(self) -> list[int]: ...


@dataclass(frozen=True)
class TokenList:
    """An `Encoding` of one text, from a list of ids."""

    ids: list[int]

    @property
    def type_ids(self) -> list[int]:
        return [0] * len(self.ids)

    def __len__(self) -> int:
        return len(self.ids)


class _Template(NamedTuple):
    """What the post-processor makes of one text or of a pair."""

    special_ids: list[list[int]]
    """The special tokens before each text, and after the last."""
    special_types: list[list[int]]
    text_types: list[int]
    size: int
    """The number of special tokens."""


class _Joined:
    """An `Encoding` of texts within a template, each cut to its `sizes`. Its lists are built only when read."""

    __slots__ = ("_cut_left", "_sizes", "_template", "_texts")

    def __init__(self, template: _Template, texts: Sequence[Tokens], sizes: list[int], cut_left: bool) -> None:
        self._template = template
        self._texts = texts
        self._sizes = sizes
        self._cut_left = cut_left

    @property
    def ids(self) -> list[int]:
        ids: list[int] = []
        for special, text, size in zip(self._template.special_ids, self._texts, self._sizes, strict=False):
            ids += special
            ids += text.ids[len(text) - size :] if self._cut_left else text.ids[:size]
        return ids + self._template.special_ids[-1]

    @property
    def type_ids(self) -> list[int]:
        template, types = self._template, []
        for special, kind, size in zip(template.special_types, template.text_types, self._sizes, strict=False):
            types += special + [kind] * size
        return types + template.special_types[-1]

    def __len__(self) -> int:
        return self._template.size + sum(self._sizes)


class Encoded(NamedTuple):
    """Inputs as tokens, and how many of them were cut."""

    rows: list[Encoding]
    lengths: list[int]
    cut: int


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, which it takes over. Errors name `file` as its origin."""

    def __init__(self, source: Any, file: str = "tokenizer.json", options: TokenizerOptions | None = None) -> None:
        if hasattr(source, "compile"):
            source.padding = source.truncation = None
            source = source.compile()
        else:
            source.no_padding()
            source.no_truncation()
        self._source = source
        self._file = file
        self._encode_many = getattr(source, "encode_batch_fast", source.encode_batch)  # 0.2x's, without offsets
        self.options = options or TokenizerOptions()
        self._single = self._probe_template(1)
        self._pair = self._probe_template(2)
        self.most_special_tokens = max(self._single.size, self._pair.size)
        self.marks_single_texts = any(self._single.text_types) or any(map(any, self._single.special_types))
        """Whether a text alone has a token type other than 0."""

    @cached_property
    def vocab_size(self) -> int:
        """The number of tokens, with the added ones."""
        return int(self._source.get_vocab_size())

    def long_texts(self, max_length: int) -> LongTexts:
        """For `encode`. One call's chunks share it, so that they share the work on a long query."""
        return LongTexts(self._plain_ids, max_length, self.options.cut_left)

    def encode(
        self, texts: Sequence[Text], max_length: int, first_index: int = 0, long_texts: LongTexts | None = None
    ) -> Encoded:
        """The tokens of texts or pairs, with special tokens. Errors count inputs from `first_index`."""
        try:
            encoded = self._encode(texts, max_length, long_texts)
        except BaseException as error:
            self._refuse(error, texts, first_index, lambda text: self._encode([text], max_length, long_texts))
        if 0 in encoded.lengths:
            index = first_index + encoded.lengths.index(0)
            raise blame(InputError, index, "has no tokens; leave out empty texts")
        return encoded

    def ids(self, text: str, *, special_tokens: bool, index: int = 0) -> list[int]:
        """All the tokens of input `index`, with those that the post-processor adds if `special_tokens`."""
        return self.many_ids([text], special_tokens=special_tokens, first_index=index)[0]

    def many_ids(self, texts: list[str], *, special_tokens: bool, first_index: int = 0) -> list[list[int]]:
        """As `ids`, for each of several texts."""
        try:
            return [row.ids for row in self._library_rows(texts, special_tokens)]
        except BaseException as error:
            self._refuse(error, texts, first_index, lambda text: self._encode_many([text]))

    def kept_ids(self, texts: list[str], long_texts: LongTexts, first_index: int = 0) -> list[list[int]]:
        """Each text's tokens without special ones: all of them, or more than `long_texts` keeps."""
        try:
            return [tokens.ids for tokens in self._tokens(texts, long_texts)]
        except BaseException as error:
            self._refuse(error, texts, first_index, lambda text: self._tokens([text], long_texts))

    def query_excerpt(self, query: str, long_texts: LongTexts, index: int) -> str:
        """A shorter text whose kept tokens are those of a long query."""
        try:
            return long_texts.query_excerpt(query).text
        except BaseException as error:
            self._refuse(error, [query], index, long_texts.query_excerpt)

    def count(self, text: str, bound: int, *, special_tokens: bool, index: int = 0) -> int:
        """The length of `ids`, or `bound` if that is less. Tokenising stops there."""
        count = partial(count_tokens, self._plain_ids, bound=bound)
        try:
            return min(count(text) + (self._single.size if special_tokens else 0), bound)
        except BaseException as error:
            self._refuse(error, [text], index, count)

    def decode(self, ids: list[int], *, special_tokens: bool = False) -> str:
        """The text of `ids`, without those that the vocabulary lacks."""
        try:
            text: str = self._source.decode(ids, skip_special_tokens=not special_tokens)
        except BaseException as error:
            if not is_library_failure(error):
                raise
            raise CheckpointError(self._damaged(f"decode the tokens {ids!s:.60}", error)) from error
        return text

    def token_id(self, token: str) -> int | None:
        """The id of a token, if the vocabulary has it."""
        index: int | None = self._source.token_to_id(token)
        return index

    def token(self, index: int) -> str | None:
        """A token as the vocabulary spells it, if it has that id."""
        token: str | None = self._source.id_to_token(index)
        return token

    def enclose(self, *texts: list[int]) -> Encoding:
        """The tokens of one text or of a pair, uncut, with the special ones around them."""
        template = self._single if len(texts) == 1 else self._pair
        return _Joined(template, list(map(TokenList, texts)), list(map(len, texts)), cut_left=False)

    def text_start(self, first: list[int] | None = None) -> int:
        """Where `enclose` puts a text alone, or the one that is paired with `first`."""
        if first is None:
            return len(self._single.special_ids[0])
        return len(first) + sum(map(len, self._pair.special_ids[:2]))

    def prompt_length(self, prompt: str, max_length: int) -> int:
        """How many leading tokens of a prompted text are special or the prompt's."""
        return self.encode([prompt], max_length).lengths[0] - len(self._single.special_ids[-1])

    def _library_rows(self, texts: Sequence[Any], special_tokens: bool) -> list[Encoding]:
        if len(texts) == 1 and len(texts[0]) < _LONG:
            return [self._source.encode(texts[0], add_special_tokens=special_tokens)]
        return self._encode_many(texts, add_special_tokens=special_tokens) if texts else []

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._library_rows(texts, special_tokens=False)]

    def _encode(self, texts: Sequence[Text], max_length: int, long_texts: LongTexts | None) -> Encoded:
        longest = long_texts.threshold if long_texts else _LONG
        if set(map(type, texts)) != {str} or max(map(len, texts)) > longest:
            return self._encode_in_parts(texts, max_length, long_texts or self.long_texts(max_length))
        rows = self._library_rows(texts, special_tokens=True)
        lengths = list(map(len, rows))
        if max(lengths) <= max_length:
            return Encoded(rows, lengths, 0)
        too_long = [index for index, length in enumerate(lengths) if length > max_length]
        template = self._single
        for index in too_long:
            text = TokenList(rows[index].ids[len(template.special_ids[0]) :][: lengths[index] - template.size])
            rows[index] = _Joined(template, [text], [max_length - template.size], self.options.cut_left)
            lengths[index] = max_length
        return Encoded(rows, lengths, len(too_long))

    def _encode_in_parts(self, texts: Sequence[Text], max_length: int, long_texts: LongTexts) -> Encoded:
        """Tokenise each distinct text alone, then cut and join."""
        queries = {text[0] for text in texts if not isinstance(text, str)}
        tokens: dict[str, Tokens] = {
            query: TokenList(long_texts.query_excerpt(query).ids)
            for query in queries
            if len(query) > long_texts.threshold
        }
        others = list((queries | {text if isinstance(text, str) else text[1] for text in texts}) - tokens.keys())
        tokens.update(zip(others, self._tokens(others, long_texts), strict=True))
        rows: list[Encoding] = []
        cut = 0
        for text in texts:
            template = self._single if isinstance(text, str) else self._pair
            parts = [tokens[text]] if isinstance(text, str) else [tokens[text[0]], tokens[text[1]]]
            sizes, room = list(map(len, parts)), max_length - template.size
            if sum(sizes) > room:
                cut += 1
                sizes = [room] if isinstance(text, str) else _longest_first(text, sizes, room, long_texts)
            rows.append(_Joined(template, parts, sizes, self.options.cut_left))
        return Encoded(rows, list(map(len, rows)), cut)

    def _tokens(self, texts: list[str], long_texts: LongTexts) -> list[Tokens]:
        longest = long_texts.threshold
        whole = iter(self._library_rows([text for text in texts if len(text) <= longest], special_tokens=False))
        excerpts = iter(long_texts.excerpts([text for text in texts if len(text) > longest]))
        return [next(whole) if len(text) <= longest else TokenList(next(excerpts).ids) for text in texts]

    def _probe_template(self, count: int) -> _Template:
        """Find the special tokens around `count` texts by seeing where a text's tokens appear among them."""

        def encode(texts: list[str]) -> Any:
            return self._source.encode_batch([texts[0] if count == 1 else tuple(texts)])[0]

        empty = encode([""] * count)
        ids, types = empty.ids, empty.type_ids
        places, text_types = [], []
        for filled in range(count):
            for probe in (_PROBE, *filter(None, map(self.token, range(8)))):  # a small vocabulary may drop the first
                row = encode([probe if text == filled else "" for text in range(count)])
                if len(row) > len(ids):
                    break
            place = next((place for place, token in enumerate(ids) if token != row.ids[place]), len(ids))
            places.append(place)
            text_types.append(row.type_ids[place] if len(row) > place else 0)
        if places != sorted(places):
            raise UnsupportedError(f"{self._file} puts a pair's second text first, which WarpNet does not support")
        spans = [slice(start, stop) for start, stop in zip([0, *places], [*places, len(ids)], strict=True)]
        return _Template([ids[span] for span in spans], [types[span] for span in spans], text_types, len(ids))

    def _refuse(
        self, failure: BaseException, texts: Sequence[Text], first_index: int, attempt: Callable[[Any], object]
    ) -> NoReturn:
        """Raise an error about the first of `texts` on which `attempt` fails, unless `failure` is not the library's."""
        if not is_library_failure(failure):
            raise failure
        for index, text in enumerate(texts, first_index):
            try:
                for part in [text] if isinstance(text, str) else text:
                    part.encode()
                attempt(text)
            except UnicodeEncodeError as error:
                reason = f"holds the lone surrogate {error.object[error.start]!a}, which is not text; remove it"
                raise blame(InputError, index, reason) from None
            except BaseException as error:
                if not is_library_failure(error):
                    raise
                if isinstance(error, Exception):  # as for a word that the vocabulary cannot spell
                    raise blame(InputError, index, f"cannot be tokenised with {self._file}: {error}") from error
                reason = f"has no tokens: {self._damaged('encode it', error)}"
                raise blame(CheckpointError, index, reason) from error
        raise CheckpointError(self._damaged("encode the inputs", failure)) from failure

    def _damaged(self, task: str, error: BaseException) -> str:
        return f"the settings in {self._file} fail to {task} ({error!s:.200}); repair the file or download it again"


def is_library_failure(error: BaseException) -> bool:
    """Whether `tokenizers` refused or panicked. A panic's class derives from BaseException, and cannot be imported."""
    return type(error).__name__ == "PanicException" or (
        isinstance(error, Exception) and not isinstance(error, MemoryError)
    )


def _longest_first(pair: tuple[str, str], sizes: list[int], room: int, long_texts: LongTexts) -> list[int]:
    """Share `room` by shortening the longer text. An odd token goes to the longer one, or in a tie to the second."""
    first_is_longer = sizes[0] > sizes[1]
    if room % 2 and min(sizes) > room and max(map(len, pair)) > long_texts.threshold:  # a size is only an excerpt's
        first_is_longer = long_texts.has_more_tokens(*pair)
    shorter = min(*sizes, room // 2)
    return [room - shorter, shorter] if first_is_longer else [shorter, room - shorter]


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

"""A byte-level BPE tokenizer of any size, made without a network.

What a grammar's token mask costs depends on how many tokens there are, and on how they are spelled. So this has the
kinds of token that Llama 3's vocabulary has: words with and without a space, numbers of up to three digits, runs of
whitespace and of punctuation, and text in other scripts. Real words come from the manual that ships with Python, and
further ones are spliced together from those.
"""

import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from pydoc_data.topics import topics

END_OF_TEXT = "<|end_of_text|>"

_PUNCTUATION = '""",,::{}[]().;\'-=_/\\<>*\n'
_SCRIPTS = (range(0x430, 0x450), range(0x627, 0x64B), range(0x3041, 0x3094), range(0x4E00, 0x5600))
_SHARES = {"word": 0.87, "punctuation": 0.04, "other script": 0.09}  # of the invented pieces


def files(vocabulary: int) -> dict[str, str]:
    """The tokenizer's files by name. Its last token ends a reply."""
    tokens, merges = _learn(vocabulary - 1)
    alphabet = _byte_alphabet()

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(alphabet)

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary - 1, "content": END_OF_TEXT, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {spell(token): index for index, token in enumerate(tokens)},
            "merges": [[spell(left), spell(right)] for left, right in merges],
        },
    }
    return {
        "tokenizer.json": json.dumps(tokenizer),
        "tokenizer_config.json": json.dumps({"eos_token": END_OF_TEXT}),
        "generation_config.json": json.dumps({"eos_token_id": vocabulary - 1}),
    }


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE writes each byte that is no visible character as one from U+0100 on."""
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {byte: 0x100 + index for index, byte in enumerate(invisible)}


def _learn(size: int) -> tuple[list[bytes], list[tuple[bytes, bytes]]]:
    """Tokens and merges. Each piece is cut into the longest tokens so far, which are merged from the left."""
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    merges = []
    pieces = _pieces()
    while len(tokens) < size:
        piece = next(pieces).encode()
        left = _longest_prefix(piece, tokens)
        while left != piece and len(tokens) < size:
            right = _longest_prefix(piece[len(left) :], tokens)
            merges.append((left, right))
            left += right
            tokens[left] = None
    return list(tokens), merges


def _longest_prefix(piece: bytes, tokens: dict[bytes, None]) -> bytes:
    return next(piece[:end] for end in range(len(piece), 0, -1) if piece[:end] in tokens)


def _pieces() -> Iterator[str]:
    """The manual's own pieces, the most frequent first; numbers and indents; then invented pieces without end."""
    counts = Counter(re.findall(r" ?[A-Za-z]+| ?[^\sA-Za-z0-9]{1,4}\n*", " ".join(topics.values())))
    yield from (piece for piece, _ in counts.most_common())
    for digits in (2, 3):
        yield from map("".join, itertools.product("0123456789", repeat=digits))
    for length in range(1, 65):
        yield from (" " * length, " " * length + "\n", "\t" * min(length, 12), "\n" * min(length, 12))
    words = sorted({piece.strip().lower() for piece in counts if piece.strip().isalpha()})
    draw = random.Random(0)
    while True:
        (kind,) = draw.choices(list(_SHARES), list(_SHARES.values()))
        if kind == "word":
            piece = draw.choice(words)[: draw.randint(1, 4)] + draw.choice(words)[-draw.randint(2, 5) :]
            piece = piece.capitalize() if draw.random() < 0.3 else piece
        elif kind == "punctuation":
            piece = "".join(draw.choices(_PUNCTUATION, k=draw.randint(2, 4)))
        else:
            piece = "".join(map(chr, draw.choices(draw.choice(_SCRIPTS), k=draw.randint(1, 4))))
        yield " " + piece if draw.random() < 0.5 else piece

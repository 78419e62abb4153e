"""A tokenizer whose every token is a word, such as "w1234", so that a text gives back its token ids exactly."""

import json
from collections.abc import Iterable

import numpy as np

_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def text(token_ids: Iterable[int]) -> str:
    """The words of these tokens."""
    return " ".join(_SPECIALS[token] if token < len(_SPECIALS) else f"w{token}" for token in token_ids)


def token_ids(words: str) -> list[int]:
    """The inverse of `text`."""
    return [_SPECIALS.index(word) if word in _SPECIALS else int(word[1:]) for word in words.split()]


def random_text(random: np.random.Generator, count: int, vocabulary: int) -> str:
    """A text of `count` ordinary tokens."""
    return text(random.integers(len(_SPECIALS), vocabulary, count).tolist())


def files(vocabulary: int) -> dict[str, str]:
    """The tokenizer's files by name, with a chat template that adds nothing to a message."""
    model = {
        "type": "WordPiece",
        "vocab": {word: token for token, word in enumerate(text(range(vocabulary)).split())},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": model,
    }
    return {"tokenizer.json": json.dumps(tokenizer), "chat_template.jinja": _CHAT_TEMPLATE}

"""Finds the damage in a tokenizer's files that the `tokenizers` library would pass over, or crash on.

Neither vocab.txt nor merges.txt states its length, so a cut one would pass for a smaller vocabulary.
"""

import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path

from warpnet.checkpoint.folder import Checkpoint
from warpnet.errors import CheckpointError, WarpNetWarning

MAX_TOKEN_ID = 9_999_999

_LARGE_VALUE = re.compile(rf'":\s*\d{{{len(str(MAX_TOKEN_ID)) + 1}}}')
_LEAST_FILLED = 0.9  # of the word table, which is often padded to a round size
_MOST_UNMERGED = 0.01  # of the vocabulary, since tokens may have been added to it by hand


def read_word_pieces(checkpoint: Checkpoint) -> list[str]:
    """The tokens in vocab.txt. Far fewer than the model has is only a warning, since a whole file can be so."""
    text, path = checkpoint.read_text("vocab.txt"), checkpoint.path("vocab.txt")
    if not text:
        raise CheckpointError(f"{path} is empty; download or save it again")
    tokens = text.removesuffix("\n").split("\n")
    size = checkpoint.config.integer("vocab_size", len(tokens))
    if len(tokens) < _LEAST_FILLED * size:
        message = f"{path} may be cut short: it has {len(tokens):,} tokens and the model {size:,}; download it again"
        warnings.warn(message, WarpNetWarning, stacklevel=1)
    return tokens


def read_merges(checkpoint: Checkpoint, vocab: Collection[str]) -> list[str]:
    """The lines of merges.txt, which must lead to the tokens of `vocab` that are two others joined."""
    lines = (checkpoint.read_text("merges.txt") or "").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    made = {merge.replace(" ", "") for merge in merges}
    lost = sum(
        any(token[:cut] in vocab and token[cut:] in vocab for cut in range(1, min(len(token), 256)))
        for token in vocab
        if token not in made
    )
    if lost > _MOST_UNMERGED * len(vocab):
        raise CheckpointError(
            f"{checkpoint.path('merges.txt')} is cut short or from another model: no merge makes {lost:,} of the "
            "tokens in vocab.json; download it again"
        )
    return merges


def check_token_ids(description: str, path: Path) -> None:
    """Refuse a huge id in a tokenizer's JSON. tokenizers 1.x allocates a table that long, and aborts if it fails."""
    if not _LARGE_VALUE.search(description):  # parsing takes far longer
        return
    parsed = json.loads(description)
    vocab = parsed["model"]["vocab"]  # a Unigram model's is a list, without ids
    ids = [*(vocab.values() if isinstance(vocab, dict) else ()), *(it["id"] for it in parsed.get("added_tokens", ()))]
    if (largest := max(ids, default=0)) > MAX_TOKEN_ID:
        raise CheckpointError(f"{path} has the token id {largest:,}, over the limit of {MAX_TOKEN_ID:,}; repair it")

"""Finds the damage in a tokenizer's files that the `tokenizers` library would pass over, or crash on.

Neither vocab.txt nor merges.txt states its length, so a cut one would pass for a smaller vocabulary.
"""

import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from warpnet.checkpoint.folder import Checkpoint
from warpnet.checkpoint.weights import map_weights
from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError, WarpNetWarning

MAX_TOKEN_ID = 9_999_999

_LARGE_VALUE = re.compile(rf'":\s*\d{{{len(str(MAX_TOKEN_ID)) + 1}}}')
_ROUND_SIZES = (8, 16, 32, 64, 128)  # a padded word table ends at the next multiple of one
_MOST_UNMERGED = 0.01  # of the vocabulary, since tokens may have been added to it by hand
_FEWEST_ROWS, _TESTED_ROWS, _COMPARED_ROWS = 32, 128, 4096
# In eight BERT, MiniLM and MPNet checkpoints, the rows of [unused] tokens and of padding had a spread of at most 0.22
# or a nearness of at most 0.91. Those lost by cuts at 2%, 10%, 50% and 90% of the file had over 0.45 and 1.45.
_TRAINED_SPREAD, _TRAINED_NEARNESS = 0.33, 1.3


def read_word_pieces(checkpoint: Checkpoint) -> list[str]:
    """The tokens in vocab.txt."""
    if not (text := checkpoint.read_text("vocab.txt")):
        raise CheckpointError(f"{checkpoint.path('vocab.txt')} is empty; download or save it again")
    return text.removesuffix("\n").split("\n")


def check_word_count(checkpoint: Checkpoint, lines: int, added_ids: Collection[int]) -> None:
    """Refuse a vocab.txt of this many lines if there is a sign that it was cut.

    Having fewer tokens than the word table has rows is no such sign, since whole files do too.
    """
    path, later = checkpoint.path("vocab.txt"), {index for index in added_ids if index >= lines}
    count = lines + len(later)
    size = checkpoint.config.integer("vocab_size", count)
    if count >= size:
        return
    padded = any(size == count + -count % step for step in _ROUND_SIZES)
    mid_line = not (checkpoint.read_text("vocab.txt") or "").endswith("\n")
    counts = f"it gives {count:,} tokens and the model has {size:,}"
    if later and min(later) > lines:
        sign = f"the tokens added after it start at id {min(later):,}"
    elif mid_line and not padded:
        sign = "its last line has no end"
    elif _has_trained_rows(checkpoint, count):
        sign = "the weights of the others are trained"
    else:
        if mid_line or not padded:
            warnings.warn(f"{path} may be cut short: {counts}; check it or download it again", WarpNetWarning, 1)
        return
    raise CheckpointError(
        f"{path} is cut short: {counts}, and {sign}; download it again, or if it is whole, save a tokenizer.json "
        "beside it with transformers"
    )


def _has_trained_rows(checkpoint: Checkpoint, start: int) -> bool:
    """Whether the word table's rows from `start` on stood for tokens in training.

    Rows that no text reached are their initial noise, plus a drift that they all share. Trained rows spread about as
    widely as the rest, and each has a neighbour that is nearer than chance would put it.
    """
    arrays = map_weights(checkpoint.folder)[1]
    table = next((array for name, array in arrays.items() if name.endswith("word_embeddings.weight")), None)
    if table is None or len(table) - start < _FEWEST_ROWS:
        return False
    surplus, step = np.arange(start, len(table)), max(1, len(table) // _COMPARED_ROWS)
    every = np.s_[:: max(2, len(surplus) // _TESTED_ROWS)]
    tested, named, unnamed = (
        _centred(table[rows]) for rows in (surplus[every], np.arange(0, start, step), np.delete(surplus, every)[::step])
    )
    others = np.concatenate([named, unnamed])
    with np.errstate(all="ignore"):  # rows of zeros give NaN, which passes neither test
        spread = np.median(np.linalg.norm(tested, axis=1)) / np.median(np.linalg.norm(named, axis=1))
        cosines = tested @ others.T / np.outer(np.linalg.norm(tested, axis=1), np.linalg.norm(others, axis=1))
    by_chance = np.sqrt(2 * np.log(len(others)) / table.shape[1])
    nearness = np.median(np.nan_to_num(cosines).max(1)) / by_chance
    return bool(spread > _TRAINED_SPREAD and nearness > _TRAINED_NEARNESS)


def _centred(rows: Array) -> Array:
    centred: Array = rows.astype(np.float64)
    centred -= centred.mean(0)
    return centred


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
    path, problem = checkpoint.path("merges.txt"), f"no merge makes {lost:,} of the tokens in vocab.json"
    if lost > (0 if _ends_in_mid_merge(lines, vocab) else _MOST_UNMERGED * len(vocab)):
        raise CheckpointError(f"{path} is cut short or from another model: {problem}; download it again")
    if lost:
        warnings.warn(f"{path} may be cut short: {problem}; check it or download it again", WarpNetWarning, 1)
    return merges


def _ends_in_mid_merge(lines: list[str], vocab: Collection[str]) -> bool:
    """Whether the last line has no end and makes no new token. A cut seldom falls between two merges."""
    *earlier, last = lines
    token = last.replace(" ", "")
    is_new = " " in last.strip(" ") and token in vocab and all(line.replace(" ", "") != token for line in earlier)
    return bool(last) and not is_new


def check_token_ids(description: str, path: Path) -> None:
    """Refuse a huge id in a tokenizer's JSON. tokenizers 1.x allocates a table that long, and aborts if it fails."""
    if not _LARGE_VALUE.search(description):  # parsing takes far longer
        return
    parsed = json.loads(description)
    vocab = parsed["model"]["vocab"]  # a Unigram model's is a list, without ids
    ids = [*(vocab.values() if isinstance(vocab, dict) else ()), *(it["id"] for it in parsed.get("added_tokens", ()))]
    if (largest := max(ids, default=0)) > MAX_TOKEN_ID:
        raise CheckpointError(f"{path} has the token id {largest:,}, over the limit of {MAX_TOKEN_ID:,}; repair it")

"""Finds the damage in a tokenizer's files that the `tokenizers` library would pass over, or crash on.

Neither vocab.txt nor merges.txt states its length, so a cut one would pass for a smaller vocabulary.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path

from warpnet.checkpoint.folder import Checkpoint
from warpnet.checkpoint.keys import warn
from warpnet.errors import CheckpointError

MAX_TOKEN_ID = 9_999_999

_LARGE_VALUE = re.compile(rf'":\s*\d{{{len(str(MAX_TOKEN_ID)) + 1}}}')
_PADDING_STEPS = (8, 16, 32, 64, 128)  # a padded token embedding ends at the next multiple of one of these
_MOST_MISSING_TOKENS = 32  # so few may be added tokens whose own file was left behind
_MOST_UNMERGED = 0.01  # of the vocabulary, since tokens may have been added to it by hand


def read_word_pieces(checkpoint: Checkpoint) -> list[str]:
    """The tokens in vocab.txt."""
    if not (text := checkpoint.read_text("vocab.txt")):
        raise CheckpointError(f"{checkpoint.path('vocab.txt')} is empty; download or save it again")
    return text.removesuffix("\n").split("\n")


def check_vocab_size(checkpoint: Checkpoint, lines: int, added_ids: Collection[int]) -> None:
    """Compare a vocab.txt of this many lines with `vocab_size`, and refuse it if the counts show that it was cut.

    A whole file may have fewer tokens too: if the embedding was padded, or if either size was chosen as a round number.
    """
    path = checkpoint.path("vocab.txt")
    later_ids = {index for index in added_ids if index >= lines}
    count = lines + len(later_ids)
    size = checkpoint.config.integer("vocab_size", count)
    if count >= size:
        return
    padded = any(size == count + -count % step for step in _PADDING_STEPS)
    round_size = size % 64 == 0 or size % 100 == 0 or lines % 1000 == 0
    ends_mid_line = not (checkpoint.read_text("vocab.txt") or "").endswith("\n")
    counts = f"it gives {count:,} tokens and the model has {size:,}"
    if later_ids and min(later_ids) > lines:
        sign = f"the tokens added after it start at id {min(later_ids):,}"
    elif ends_mid_line and not padded:
        sign = "its last line has no end"
    elif size - count > _MOST_MISSING_TOKENS and not padded and not round_size:
        sign = "padding does not explain the difference"
    else:
        if ends_mid_line or not padded:
            warn(f"{path} may be cut short: {counts}; check it or download it again")
        return
    raise CheckpointError(
        f"{path} is cut short: {counts}, and {sign}; download it again, or if it is whole, save a tokenizer.json "
        "beside it with transformers"
    )


def read_merges(checkpoint: Checkpoint, vocab: Collection[str]) -> list[str]:
    """The lines of merges.txt. A token of `vocab` that is two others joined, but has no merge, suggests a cut."""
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
        warn(f"{path} may be cut short: {problem}; check it or download it again")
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

"""Builds the original model's tokenizer from a GGUF file's metadata."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from warpnet.checkpoint import Config
from warpnet.checkpoint.gguf.settings import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, for_each_token, section, vocabulary
from warpnet.checkpoint.keys import KeyTable
from warpnet.errors import CheckpointError
from warpnet.tasks.text.tokenizer import Tokenizer, TokenizerOptions, is_library_failure
from warpnet.tasks.text.tokenizer_classes import (
    MISTRAL_WORDS,
    PLAIN_BPE,
    QWEN2_WORDS,
    QWEN3_5_WORDS,
    Json,
    byte_level_step,
    llama_components,
    split_step,
    steps,
)
from warpnet.tasks.text.tokenizer_json import post_processor

_KEYS = KeyTable(
    applied=(
        *("model", "pre", "tokens", "token_type", "scores", "merges", "suppress_tokens", "add_space_prefix"),
        *("add_bos_token", "add_eos_token", "normalizer.lowercase", "normalizer.strip_accents", "normalizer.nfc"),
    ),
    # As in llama.cpp, SentencePiece's first space follows `add_space_prefix`, and BERT always adds its separator.
    harmless=(
        *("metaspace.prepend_scheme", "add_sep_token", "token_type_count", "clean_spaces"),
        *("add_padding_token", "add_unknown_token", "add_mask_token"),
    ),
    refused=dict.fromkeys(
        ("remove_extra_whitespaces", "precompiled_charsmap", "dna_auto_tags"), "load the original checkpoint"
    ),
)
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_NFC = {"type": "NFC"}
_BERT_ENDS = {"bos_token": "[CLS]", "eos_token": "[SEP]"}
_PADDING = re.compile(r"\[PAD\d+\]")  # what the converter calls the embedding's rows that have no token
_LONGEST_PIECE = 256  # characters; SentencePiece's are 16 by default
_LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_GPT4O_WORDS = MISTRAL_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_GPT4O_WORDS = re.sub(r"(\\p\{M\}\][+*])\|", r"\1(?i:'s|'t|'re|'ve|'m|'ll|'d)?|", _GPT4O_WORDS)


class _Rules(NamedTuple):
    """What a file only names of a byte-level tokenizer."""

    steps: list[Json]
    normalizer: Json | None = None
    ignore_merges: bool = False
    adds_bos: bool = False
    """Unless the file says."""


def _words(pattern: str) -> list[Json]:
    return [split_step(pattern), byte_level_step(use_regex=False)]


_PRE_TOKENIZERS = {
    "gpt-2": _Rules([byte_level_step()]),
    **dict.fromkeys(("smollm", "refact"), _Rules([{"type": "Digits", "individual_digits": True}, byte_level_step()])),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Rules(_words(_LLAMA3_WORDS), None, True, True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Rules(_words(QWEN2_WORDS), _NFC)),
    **dict.fromkeys(("tekken", "pixtral"), _Rules(_words(MISTRAL_WORDS), None, True, True)),
    "qwen35": _Rules(_words(QWEN3_5_WORDS), _NFC),
    "dbrx": _Rules(_words(_LLAMA3_WORDS)),  # Phi-4's and Granite 4's
    "smaug-bpe": _Rules(_words(_LLAMA3_WORDS), ignore_merges=True),  # SmolLM3's
    "gpt-4o": _Rules(_words(_GPT4O_WORDS)),  # Phi-4-mini's
}


def gguf_tokenizer(metadata: Config) -> Tokenizer | None:
    """The tokenizer, unless the file has none."""
    if metadata.text("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return None
    source, (text, options) = metadata.source, _described(metadata)
    del metadata  # whose strings need not add to the peak of building
    import tokenizers

    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(text), source, options)
    except BaseException as error:
        if not is_library_failure(error):
            raise
        raise CheckpointError(f"{source} has a damaged tokenizer ({error!s:.200}); convert it again") from error


def _described(metadata: Config) -> tuple[str, TokenizerOptions]:
    """The text of a tokenizer.json, and the options that go with it."""
    own = section(metadata, "tokenizer.ggml.")
    model = own.choice("model", ("bert", "gemma4", "gpt2", "llama"))
    _check_keys(own, model)
    tokens, types = vocabulary(metadata)
    ids = {role: f"{name}_token_id" for name, role in _ROLES.items() if f"{name}_token_id" in own}
    named = {role: own.integer(key, minimum=0, maximum=len(tokens) - 1) for role, key in ids.items()}
    count = len(tokens)
    while count and _PADDING.fullmatch(tokens[count - 1]) and count - 1 not in named.values():
        count -= 1
    vocab = {token: index for index, token in enumerate(tokens[:count])}
    if len(vocab) < count or not count:
        raise own.invalid("tokens", "an array of texts that all differ")
    added = [
        _added(index, token, special=types[index] != USER_DEFINED)
        for token, index in vocab.items()
        if types[index] in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    if model == "bert":
        description, adds_bos = _word_piece(own, tokens[:count], types), True
        named |= {role: description["model"]["vocab"][text] for role, text in _BERT_ENDS.items()}
    elif model == "gemma4":
        description, adds_bos = _pieces(own, vocab, _stated_merges(own), prefix=False), True
    elif model == "gpt2":
        description, adds_bos = _byte_level(own, vocab)
    else:
        description, adds_bos = _sentencepiece(metadata, own, vocab, types), True
        if metadata.text("general.architecture") == "phi3":  # whose tokens take the spaces after them
            added = [entry | {"rstrip": entry["content"] not in ("<unk>", "<s>", "<|endoftext|>")} for entry in added]

    if own.flag("normalizer.nfc", False) and description["normalizer"] != _NFC:
        description["normalizer"] = {"type": "Sequence", "normalizers": [_NFC, *steps(description["normalizer"])]}
    ends = [end for end in ("bos", "eos") if own.flag(f"add_{end}_token", adds_bos and end == "bos") or model == "bert"]
    for end in ends:
        if f"{end}_token" not in named:
            raise own.invalid(f"{end}_token_id", "a token's id, since this tokenizer adds it to each text")
    around = {f"{end}_token": (tokens[named[f"{end}_token"]], named[f"{end}_token"]) for end in ends}
    template = post_processor(" ".join(ends) or "none", around)
    description |= {"version": "1.0", "added_tokens": added, "post_processor": template}
    options = TokenizerOptions(
        {role: tokens[index] for role, index in named.items()}, added_tokens=tuple(entry["content"] for entry in added)
    )
    return json.dumps(description), options


def _check_keys(own: Config, model: str) -> None:
    """The ids of tokens for other roles, such as filling in code, change no text's ids."""
    _KEYS.check(own.overridden({key: None for key in own.values if key.endswith("_token_id")}))
    if model != "bert":
        own.refuse("only WordPiece tokenizers take it", "normalizer.lowercase", "normalizer.strip_accents")
    if model in ("gpt2", "gemma4"):
        own.refuse("only SentencePiece tokenizers take it", "add_space_prefix")
        own.choice("metaspace.prepend_scheme", ("never",), "never")


def _added(index: int, token: str, *, special: bool) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": token, **flags, "special": special}


def _byte_level(own: Config, vocab: dict[str, int]) -> tuple[Json, bool]:
    """The description, and whether a text starts with BOS by default."""
    if own.text("pre", "default") == "default":
        raise own.unsupported("pre", "the file does not say how to split a text into words, so convert it again")
    rules = _PRE_TOKENIZERS[own.choice("pre", _PRE_TOKENIZERS)]
    merges = _stated_merges(own)
    description = {
        "normalizer": rules.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules.steps},
        "decoder": byte_level_step(),
        "model": {"type": "BPE", **PLAIN_BPE, "ignore_merges": rules.ignore_merges, "vocab": vocab, "merges": merges},
    }
    return description, rules.adds_bos


def _word_piece(own: Config, tokens: list[str], types: list[int]) -> Json:
    """A file marks the pieces that start a word, where BERT marks those that go on with one."""

    def original(token: str, kind: int) -> str:
        unmarked = kind == CONTROL or (token.startswith("[") and token.endswith("]"))
        return token if unmarked else token[1:] if token.startswith("▁") else f"##{token}"

    vocab = {original(token, kind): index for index, (token, kind) in enumerate(zip(tokens, types, strict=False))}
    if not {"[UNK]", *_BERT_ENDS.values()} <= vocab.keys():
        raise own.invalid("tokens", "an array that has [UNK], [CLS] and [SEP]")
    lowercase = own.flag("normalizer.lowercase", True)
    case = {"lowercase": lowercase, "strip_accents": own.flag("normalizer.strip_accents", lowercase)}
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **case},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", **pieces, "vocab": vocab},
    }


def _stated_merges(own: Config) -> list[str]:
    if not (merges := own.texts("merges")):
        raise own.invalid("merges", "an array of pairs of tokens")
    return merges


def _sentencepiece(metadata: Config, own: Config, vocab: dict[str, int], types: list[int]) -> Json:
    """SentencePiece joins the neighbours that make the piece with the best score, which ranks its merges."""
    own.choice("pre", ("default",), "default")
    scores = for_each_token(metadata, "tokenizer.ggml.scores", float, 0.0)
    pieces = [piece for piece, index in vocab.items() if types[index] == NORMAL]
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise own.invalid("tokens", f"an array of pieces of at most {_LONGEST_PIECE} characters")
    merges = []
    for piece in sorted(pieces, key=lambda piece: -scores[vocab[piece]]):
        pairs = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece)) if piece[:cut] in vocab]
        merges += sorted((pair for pair in pairs if pair[1] in vocab), key=lambda pair: vocab[pair[0]])
    return _pieces(own, vocab, merges, prefix=own.flag("add_space_prefix", True))


def _pieces(own: Config, vocab: dict[str, int], merges: Sequence[object], *, prefix: bool) -> Json:
    """BPE over a whole text, whose spaces are marked. With `prefix`, it starts with one."""
    marks: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    if prefix:
        marks.insert(0, {"type": "Prepend", "prepend": "▁"})
    usual = llama_components(Config({"add_prefix_space": prefix}, own.source), {})
    return {
        "normalizer": {"type": "Sequence", "normalizers": marks},
        "pre_tokenizer": None,
        "decoder": usual["decoder"],
        "model": {"type": "BPE", **usual["model"], "vocab": vocab, "merges": merges},
    }

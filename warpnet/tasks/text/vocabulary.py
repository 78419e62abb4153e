"""Finds a checkpoint's tokenizer: its tokenizer.json, or one described afresh from older vocabulary files."""

import json
from typing import Any

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.files import MAX_JSON_BYTES, parse_json
from warpnet.checkpoint.vocabularies import check_token_ids, check_word_count, read_merges, read_word_pieces
from warpnet.errors import CheckpointError, MissingFileError, UnsupportedError, WarpNetError
from warpnet.tasks.text.tokenizer import Tokenizer, is_library_failure

_BERT_SPECIALS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_ROBERTA_SPECIALS = {"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_WORDPIECE_SPECIALS = {
    "bert": _BERT_SPECIALS,
    "distilbert": _BERT_SPECIALS,
    "electra": _BERT_SPECIALS,
    "mpnet": _ROBERTA_SPECIALS | {"unk": "[UNK]"},
}
_BYTE_PAIR_SPECIALS = {"roberta": _ROBERTA_SPECIALS, "gpt2": dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>")}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CONVERT = "write one with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"


def load_tokenizer(checkpoint: Checkpoint, settings: Config, *, lowercase: bool) -> Tokenizer | None:
    """The tokenizer, if the files describe one that can be built. `settings` is tokenizer_config.json."""
    family = settings.text("tokenizer_class", checkpoint.config.text("model_type"))
    family = family.removesuffix("Fast").removesuffix("Tokenizer").lower()
    name, text = "tokenizer.json", checkpoint.read_text("tokenizer.json")
    if text is None:
        if family in _WORDPIECE_SPECIALS and checkpoint.has(name := "vocab.txt"):
            text = json.dumps(_wordpiece(checkpoint, settings, family))
        elif family in _BYTE_PAIR_SPECIALS and checkpoint.has(name := "vocab.json") and checkpoint.has("merges.txt"):
            text = json.dumps(_byte_pairs(checkpoint, settings, family))
        else:
            return None
    elif family == "bertjapanese":
        raise settings.unsupported("tokenizer_class", "it splits words in a way that tokenizer.json cannot describe")
    if settings.flag("split_special_tokens", False):
        raise settings.unsupported("split_special_tokens", "special tokens in a text are always kept whole")
    if not text:
        raise CheckpointError(f"{checkpoint.path(name)} is empty; download or save it again")
    cut_left = settings.choice("truncation_side", ("left", "right"), "right") == "left"

    import tokenizers

    try:
        if family == "roberta" and "add_prefix_space" in settings:
            text = _with_prefix_space(text, settings.flag("add_prefix_space"))
        check_token_ids(text, checkpoint.path(name))
        source = tokenizers.Tokenizer.from_str(text)
        if family in _WORDPIECE_SPECIALS:
            _override_normalizer(source, settings)
        if lowercase:
            steps = [tokenizers.normalizers.Lowercase(), source.normalizer]
            source.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        return Tokenizer(source, str(checkpoint.path(name)), cut_left=cut_left)
    except BaseException as error:
        if isinstance(error, WarpNetError) or not is_library_failure(error):
            raise
        if len(text) <= MAX_JSON_BYTES:
            parse_json(text, str(checkpoint.path(name)))  # which names the plainer causes better
        raise CheckpointError(
            f"{checkpoint.path(name)} is not a tokenizer that tokenizers {tokenizers.__version__} can build "
            f"({error!s:.200}); repair it or download it again"
        ) from error


def no_tokenizer(checkpoint: Checkpoint) -> WarpNetError:
    """The error for text given to a model whose tokenizer could not be built."""
    for name in ("tokenizer.model", "sentencepiece.bpe.model", "spiece.model", "vocab.txt", "vocab.json"):
        if checkpoint.has(name):
            beside = " or merges.txt" if name == "vocab.json" and not checkpoint.has("merges.txt") else ""
            return UnsupportedError(
                f"{checkpoint.folder} has {name} but no tokenizer.json{beside}, which this tokenizer needs; {_CONVERT}"
            )
    return MissingFileError(
        f"{checkpoint.folder} has no tokenizer.json or vocabulary, so the model takes only token ids; "
        f"pass ids, or {_CONVERT}"
    )


def _override_normalizer(source: Any, settings: Config) -> None:
    """For BERT's tokenizer, transformers lets tokenizer_config.json overrule tokenizer.json."""
    from tokenizers.normalizers import BertNormalizer

    if isinstance(old := source.normalizer, BertNormalizer):
        source.normalizer = BertNormalizer(
            clean_text=old.clean_text,
            handle_chinese_chars=settings.flag("tokenize_chinese_chars", old.handle_chinese_chars),
            strip_accents=settings.flag("strip_accents") if "strip_accents" in settings else old.strip_accents,
            lowercase=settings.flag("do_lower_case", old.lowercase),
        )


def _with_prefix_space(text: str, wanted: bool) -> str:
    """For RoBERTa's tokenizer, transformers takes this setting from tokenizer_config.json, not tokenizer.json."""
    description = json.loads(text)
    step = description.get("pre_tokenizer") or {}
    if step.get("type") != "ByteLevel" or step.get("add_prefix_space") == wanted:
        return text
    step["add_prefix_space"] = wanted
    return json.dumps(description)


def _wordpiece(checkpoint: Checkpoint, settings: Config, family: str) -> dict[str, Any]:
    pieces = read_word_pieces(checkpoint)
    vocab = {token: index for index, token in enumerate(pieces)}
    specials, added = _added_tokens(checkpoint, settings, "vocab.txt", vocab, _WORDPIECE_SPECIALS[family])
    check_word_count(checkpoint, len(pieces), [token["id"] for token in added])
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    model = {"unk_token": specials["unk"][0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "BertNormalizer", **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _post_processor(specials, like_roberta=family == "mpnet"),
        "model": {"type": "WordPiece", **model, "vocab": vocab},
    }


def _byte_pairs(checkpoint: Checkpoint, settings: Config, family: str) -> dict[str, Any]:
    vocab = Config.read(checkpoint.path("vocab.json")).values
    specials, added = _added_tokens(checkpoint, settings, "vocab.json", vocab, _BYTE_PAIR_SPECIALS[family])
    prefix_space = settings.flag("add_prefix_space", False)
    merges = read_merges(checkpoint, vocab)
    if family == "gpt2" and settings.flag("add_bos_token", False):
        raise settings.unsupported("add_bos_token", f"the folder needs a tokenizer.json; {_CONVERT}")
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "post_processor": _post_processor(specials, like_roberta=True) if family == "roberta" else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def _post_processor(specials: dict[str, tuple[str, int]], *, like_roberta: bool) -> dict[str, Any]:
    marks = {"cls": specials["cls"], "sep": specials["sep"]}
    if like_roberta:
        return {"type": "RobertaProcessing", **marks, "trim_offsets": True, "add_prefix_space": False}
    return {"type": "BertProcessing", **marks}


def _added_tokens(
    checkpoint: Checkpoint, settings: Config, file: str, vocab: dict[str, int], defaults: dict[str, str]
) -> tuple[dict[str, tuple[str, int]], list[dict[str, Any]]]:
    """The text and id of each special token by its role, and every token that is matched before the vocabulary."""
    added: dict[str, dict[str, Any]] = {}

    def add(token: Config, index: int, **usual: bool) -> None:
        flags = {flag: token.flag(flag, usual.get(flag, False)) for flag in _TOKEN_FLAGS}
        added.setdefault(token.text("content"), {"id": index, "content": token.text("content"), **flags})

    def described(value: object, source: Config) -> Config:
        return Config({"content": value} if isinstance(value, str) else value, source.source)

    listed = settings.section("added_tokens_decoder")
    for key in listed.values:
        if not key.isdecimal():
            raise settings.invalid("added_tokens_decoder", "an object whose keys are token ids")
        add(listed.section(key), int(key))

    older = checkpoint.read_config("special_tokens_map.json")
    source = settings if listed.values or older is None else Config(settings.values | older.values, older.source)
    extra = checkpoint.read_config("added_tokens.json") or Config({}, "added_tokens.json")
    ids = vocab | {text: extra.integer(text, minimum=0) for text in extra.values}
    ids |= {text: token["id"] for text, token in added.items()}
    specials = {}
    for role, default in defaults.items():
        token = described(source.values.get(f"{role}_token") or default, source)
        if (text := token.text("content")) in ids:
            specials[role] = text, ids[text]
            add(token, ids[text], special=True)
        elif role in ("cls", "sep", "unk"):
            raise CheckpointError(
                f"{checkpoint.path(file)} lacks the {role} token {text!r}, so it is cut short or from another model; "
                "download it again"
            )
    others = source.values.get("additional_special_tokens")
    for token in (described(value, source) for value in (others if isinstance(others, list) else [])):
        if token.text("content") in ids:
            add(token, ids[token.text("content")], special=True)
    for text in extra.values:
        add(described(text, extra), ids[text], normalized=True)
    return specials, sorted(added.values(), key=lambda token: token["id"])

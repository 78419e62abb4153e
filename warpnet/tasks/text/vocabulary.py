"""Builds a checkpoint's tokenizer from its files, to give the ids that transformers' AutoTokenizer gives."""

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.files import MAX_JSON_BYTES, parse_json
from warpnet.checkpoint.keys import KeyTable, warn, warn_of_custom_code
from warpnet.checkpoint.vocabularies import check_vocab_size
from warpnet.errors import CheckpointError, MissingFileError, UnsupportedError, WarpNetError
from warpnet.tasks.text import tokenizer_json
from warpnet.tasks.text.added_tokens import LIST_KEYS, AddedTokens
from warpnet.tasks.text.tokenizer import Spelling, Tokenizer, TokenizerOptions, is_library_failure
from warpnet.tasks.text.tokenizer_classes import (
    CLASSES,
    GENERIC,
    MISTRAL_WORDS,
    TokenizerClass,
    class_name,
    normalizer_overrides,
    split_step,
    steps,
)
from warpnet.tasks.text.tokenizer_json import Description

# tokenizer_config.json. Any key that ends in "_token" is applied too, as a special token.
TOKENIZER_KEYS = KeyTable(
    applied=(
        *("tokenizer_class", "auto_map", "added_tokens_decoder", *LIST_KEYS, "chat_template", "model_input_names"),
        *("model_max_length", "max_len", "truncation_side", "do_lower_case", "strip_accents", "tokenize_chinese_chars"),
        *("add_prefix_space", "legacy", "fix_mistral_regex", "clean_up_tokenization_spaces"),
        *("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", "response_template"),
    ),
    harmless=(
        # Padding, which WarpNet does not do, and what a training run's last call left behind.
        *("padding_side", "pad_to_multiple_of", "pad_token_type_id", "padding", "truncation", "truncation_strategy"),
        *("max_length", "max_seq_length", "stride", "return_tensors", "return_token_type_ids", "add_special_tokens"),
        # Where the tokenizer came from, and how it was loaded.
        *("name_or_path", "tokenizer_file", "special_tokens_map_file", "full_tokenizer_file", "vocab_file"),
        *("merges_file", "init_inputs", "backend", "is_local", "local_files_only", "files_loaded", "from_slow"),
        *("use_fast", "trust_remote_code", "cache_dir", "revision", "verbose", "processor_class", "vocab_size"),
        *("unsloth_version", "fast", "errors", "trim_offsets"),
        # Whisper's, for the labels of training. A transcript's prompt comes from generation_config.json.
        *("language", "task", "predict_timestamps", "return_attention_mask", "normalizer_file"),
        # Options of the Python tokenizers, which transformers no longer runs for these classes.
        *("do_basic_tokenize", "never_split", "sp_model_kwargs", "spaces_between_special_tokens", "keep_accents"),
        *("use_default_system_prompt", "suffix_first"),
        # An older form of `response_template` that transformers drops, and a list for `sanitize_control_tokens`.
        *("response_schema", "chat_control_tokens"),
    ),
    refused={
        "split_special_tokens": "special tokens in a text are always kept whole",
        "sanitize_control_tokens": "special tokens in a message are always kept whole",
        "fast_tokenizer_files": "rename the file that applies to tokenizer.json, and remove the key",
    },
)
_CONVERT = "write one with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"


def load_tokenizer(checkpoint: Checkpoint, settings: Config, *, lowercase: bool) -> Tokenizer | None:
    """The tokenizer, if the files describe one that can be built. `settings` is tokenizer_config.json."""
    if checkpoint.is_gguf:
        from warpnet.checkpoint.gguf.model import GgufCheckpoint
        from warpnet.tasks.text.gguf_tokenizer import gguf_tokenizer

        assert isinstance(checkpoint, GgufCheckpoint)
        return gguf_tokenizer(checkpoint.take_metadata())
    text = checkpoint.read_text("tokenizer.json")
    kind = CLASSES.get(class_name(checkpoint.config, settings, has_tokenizer_json=text is not None))
    file = "tokenizer.json" if text is not None else _vocabulary_file(checkpoint, kind or GENERIC)
    if file is None:
        return None
    if kind is None:
        raise (settings if "tokenizer_class" in settings else checkpoint.config).unsupported(
            "tokenizer_class",
            "its ids may differ from tokenizer.json's. If they do not, set it to 'PreTrainedTokenizerFast'",
        )
    others = {key: value for key, value in settings.values.items() if not key.endswith("_token")}
    TOKENIZER_KEYS.check(Config(others, settings.source))
    warn_of_custom_code(settings)
    try:
        return _build(checkpoint, settings, kind, file, text, lowercase)
    except BaseException as error:
        if isinstance(error, WarpNetError | Warning) or not is_library_failure(error):
            raise
        if text is not None and len(text) <= MAX_JSON_BYTES:
            parse_json(text, str(checkpoint.path(file)))  # raises a clearer error if the JSON itself is at fault
        import tokenizers

        raise CheckpointError(
            f"{checkpoint.path(file)} is not a tokenizer that tokenizers {tokenizers.__version__} can build "
            f"({error!s:.200}); repair it or download it again"
        ) from error


def no_tokenizer(checkpoint: Checkpoint) -> WarpNetError:
    """The error for text given to a model whose tokenizer could not be built."""
    if checkpoint.is_gguf:
        return MissingFileError(f"{checkpoint.folder} has no tokenizer, so the model takes only token ids")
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


def _vocabulary_file(checkpoint: Checkpoint, kind: TokenizerClass) -> str | None:
    """The older file that can stand in for a tokenizer.json."""
    if kind.vocabulary == "WordPiece" and checkpoint.has("vocab.txt"):
        return "vocab.txt"
    if kind.vocabulary == "byte-level BPE" and checkpoint.has("vocab.json") and checkpoint.has("merges.txt"):
        return "vocab.json"
    return None


def _build(
    checkpoint: Checkpoint, settings: Config, kind: TokenizerClass, file: str, text: str | None, lowercase: bool
) -> Tokenizer:
    lines = 0
    if text is not None:
        stored = tokenizer_json.from_text(checkpoint, text)
    elif file == "vocab.txt":
        stored, lines = tokenizer_json.from_word_pieces(checkpoint)
    else:
        stored = tokenizer_json.from_merges(checkpoint)
    if stored.vocabulary != kind.vocabulary:  # the folder names the wrong class, which would garble every text
        stored = stored.updated(normalizer_overrides(kind, settings, stored.fields))
        kind = GENERIC._replace(gives_token_types=kind.gives_token_types)
    padding = stored.fields.get("padding") or {}
    added = AddedTokens(checkpoint, settings, {"pad_token": padding.get("pad_token"), **kind.special_tokens})
    special_tokens = {name: entry["content"] for name, entry in added.named.items()}
    template = kind.template
    if text is None:
        _require_special_tokens(checkpoint, file, stored, added)
        if kind.template in ("", "none"):  # beside a tokenizer.json, transformers ignores these two keys
            ends = [end for end in ("bos", "eos") if settings.flag(f"add_{end}_token", False)]
            template = " ".join(end for end in ends if f"{end}_token" in special_tokens)
    if lines:
        check_vocab_size(checkpoint, lines, added.listed)

    description = stored.updated({"added_tokens": added.merged(stored.fields["added_tokens"], kind)})
    description = _with_components(description, kind, checkpoint.config, settings, lowercase)
    if kind.vocabulary == "WordPiece":
        description = description.updated({"model": {"unk_token": special_tokens.get("unk_token", "[UNK]")}})
    added_tokens = tuple(entry["content"] for entry in description.fields["added_tokens"])
    options = _options(settings, kind, stored, special_tokens)._replace(added_tokens=added_tokens, settings=settings)
    options = options._replace(spelling=_spelling(description))
    roles = sorted(tokenizer_json.template_roles(template)) if template else []
    for role in roles:
        if role not in special_tokens:
            raise settings.invalid(role, "a token, since this tokenizer puts it around each text")

    def build(ids: list[int]) -> Tokenizer:
        import tokenizers

        tokens = {role: (special_tokens[role], index) for role, index in zip(roles, ids, strict=True)}
        changes = {"post_processor": tokenizer_json.post_processor(template, tokens)} if template else {}
        source = tokenizers.Tokenizer.from_str(description.updated(changes).to_json())
        return Tokenizer(source, str(checkpoint.path(file)), options)

    # Only a built tokenizer knows the ids for the template. Those that the files state save building it twice.
    stated = {entry["content"]: entry["id"] for entry in stored.fields["added_tokens"]}
    if text is None:
        stated = stored.fields["model"]["vocab"]
    expected = [stated.get(special_tokens[role], 0) for role in roles]
    tokenizer = build(expected)
    if (actual := [tokenizer.token_id(special_tokens[role]) or 0 for role in roles]) != expected:
        tokenizer = build(actual)
    _warn_of_moved_tokens(checkpoint, tokenizer, added)
    return tokenizer


def _with_components(
    description: Description, kind: TokenizerClass, config: Config, settings: Config, lowercase: bool
) -> Description:
    if kind.components:
        description = description.updated(kind.components(settings, description.fields))
    words = steps(description.fields["pre_tokenizer"])
    is_mistral = config.text("model_type") in ("mistral", "mistral3")
    if settings.flag("fix_mistral_regex", False) and is_mistral and len(words) > 1:
        fixed = {"type": "Sequence", "pretokenizers": [split_step(MISTRAL_WORDS), *words[1:]]}
        description = description.updated({"pre_tokenizer": fixed})
    normalizers = steps(description.fields["normalizer"])
    if lowercase and {"type": "Lowercase"} not in normalizers:
        lowered = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *normalizers]}
        description = description.updated({"normalizer": lowered})
    return description


def _options(
    settings: Config, kind: TokenizerClass, stored: Description, special_tokens: dict[str, str]
) -> TokenizerOptions:
    stored_side = (stored.fields.get("truncation") or {}).get("direction", "Right").lower()
    gives_token_types = kind.gives_token_types
    if "model_input_names" in settings:
        gives_token_types = "token_type_ids" in settings.texts("model_input_names")
    cleans_up = settings.flag("clean_up_tokenization_spaces", False)
    if stored.vocabulary.endswith("BPE"):
        cleans_up &= settings.flag("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", False)
    cut_left = settings.choice("truncation_side", ("left", "right"), stored_side) == "left"
    return TokenizerOptions(special_tokens, cut_left, gives_token_types, cleans_up)


def _spelling(description: Description) -> Spelling:
    model, kind = description.fields["model"], description.vocabulary
    prefix, suffix = (model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix"))
    unknown = model.get("unk_id" if kind.endswith("Unigram") else "unk_token")
    normalizer = description.fields["normalizer"]
    parts = [*steps(normalizer), *steps(description.fields["pre_tokenizer"])]
    space = "▁" if any("▁" in (step.get("replacement"), step.get("content")) for step in parts) else " "
    return Spelling(normalizer, kind.startswith("byte-level"), prefix, suffix, unknown, space)


def _require_special_tokens(checkpoint: Checkpoint, file: str, stored: Description, added: AddedTokens) -> None:
    listed = {entry["content"] for entry in added.listed.values()}
    for role in ("cls", "sep", "unk"):
        text = added.named.get(f"{role}_token", {}).get("content")
        if text is not None and text not in stored.fields["model"]["vocab"] and text not in listed:
            raise CheckpointError(
                f"{checkpoint.path(file)} lacks the {role} token {text!r}, so it is cut short or from another model; "
                "download it again"
            )


def _warn_of_moved_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, added: AddedTokens) -> None:
    for index, entry in added.listed.items():
        if (actual := tokenizer.token_id(entry["content"])) != index:
            warn(
                f"the tokenizer's files in {checkpoint.folder} disagree: the added token {entry['content']!r:.60} is "
                f"listed with id {index}, but has id {actual}, as in transformers; save the tokenizer again"
            )
            return

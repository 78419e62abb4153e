"""transformers' tokenizer classes, as parts of a tokenizer.json.

Only the generic class runs tokenizer.json as it is written. The others take its vocabulary, and put their own
normaliser, pre-tokenizer and decoder around it, according to tokenizer_config.json.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from warpnet.checkpoint import Config
from warpnet.checkpoint.keys import warn

Json = dict[str, Any]

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")  # marks too
MISTRAL_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
PLAIN_BPE = {
    "dropout": None,
    "unk_token": None,
    "continuing_subword_prefix": None,
    "end_of_word_suffix": None,
    "fuse_unk": False,
    "byte_fallback": False,
    "ignore_merges": False,
}
_FALLBACK_BPE = PLAIN_BPE | {"fuse_unk": True, "byte_fallback": True}
_FALLBACK_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


class TokenizerClass(NamedTuple):
    """What one class does to a tokenizer.json."""

    vocabulary: str = ""
    """The kind that it is made for: "WordPiece", "Unigram", "BPE" or "byte-level BPE"."""
    components: Callable[[Config, Json], Json] | None = None
    """From tokenizer_config.json and the stored description, to the entries that replace the stored ones."""
    special_tokens: Mapping[str, Any] = {}
    """Those that it has unless the folder says otherwise."""
    template: str = ""
    """The special tokens around an input, as tokenizer_json.py names them; empty to keep the stored ones."""
    gives_token_types: bool = False
    resets_special_tokens: bool = False
    """Whether special tokens lose stored flags such as `lstrip`."""
    unused_tokens: tuple[str, ...] = ()
    """Those that its tokenizer.json adds, but that it never gives and its other files leave out."""


def steps(component: Json | None) -> list[Json]:
    """The steps of a normaliser or pre-tokenizer, which may be a sequence, a single one or none."""
    if not component:
        return []
    if component.get("type") != "Sequence":
        return [component]
    members = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for member in members for step in steps(member)]


def split_step(pattern: str) -> Json:
    """The pre-tokenizer that makes a word of each match of a regular expression."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level_step(prefix_space: bool = False, use_regex: bool = True) -> Json:
    """GPT-2's pre-tokenizer or decoder."""
    return {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": use_regex}


def _split_at(text: str, behavior: str) -> Json:
    return {"type": "Split", "pattern": {"String": text}, "behavior": behavior, "invert": False}


def _metaspace(prepend: str, *, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": split}


def _bert(settings: Config, stored: Json) -> Json:
    if "do_lower_case" not in settings and any(step.get("lowercase") is False for step in steps(stored["normalizer"])):
        warn(
            f"{settings.source} does not set 'do_lower_case', so texts are lowercased, as in transformers, although "
            "tokenizer.json keeps their case; set it to false if the model is cased"
        )
    usual = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    return {
        "normalizer": {"type": "BertNormalizer", **usual, **_bert_options(settings)},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    }


def normalizer_overrides(kind: TokenizerClass, settings: Config, stored: Json) -> Json:
    """What BERT's class still changes in a tokenizer.json of another kind: the stated options of its normaliser."""
    normalizer = stored["normalizer"] or {}
    if kind.components is not _bert or normalizer.get("type") != "BertNormalizer":
        return {}
    return {"normalizer": normalizer | _bert_options(settings)}


def _bert_options(settings: Config) -> Json:
    return {option: settings.flag(key) for key, option in _BERT_OPTIONS.items() if key in settings}


def _roberta(settings: Config, stored: Json) -> Json:
    pre_tokenizer = byte_level_step(settings.flag("add_prefix_space", False))
    return {"normalizer": None, "pre_tokenizer": pre_tokenizer, "decoder": byte_level_step(), "model": PLAIN_BPE}


def _gpt2(settings: Config, stored: Json) -> Json:
    # Many newer models name this class and were trained with their own rule for words, which transformers loses.
    return {} if len(steps(stored["pre_tokenizer"])) > 1 else _roberta(settings, stored)


def _gpt_neox(settings: Config, stored: Json) -> Json:
    return _roberta(settings, stored) | {"normalizer": {"type": "NFC"}}


def _qwen2(settings: Config, stored: Json, pattern: str = QWEN2_WORDS) -> Json:
    if settings.flag("add_prefix_space", False):
        raise settings.unsupported("add_prefix_space", "with this class, it would put a space before every word")
    words = [split_step(pattern), byte_level_step(use_regex=False)]
    return _gpt_neox(settings, stored) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": words}}


def _xlm_roberta(settings: Config, stored: Json) -> Json:
    metaspace = marker = _metaspace("always", split=True)
    if not settings.flag("add_prefix_space", True):
        metaspace = _metaspace("never", split=True)
        marker = _split_at("▁", "MergedWithNext")  # the same, in a form that tokenizers 1.x takes
    return {
        "normalizer": next((step for step in steps(stored["normalizer"]) if step["type"] == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marker]},
        "decoder": metaspace,
    }


def llama_components(settings: Config, stored: Json) -> Json:
    """Those of a SentencePiece tokenizer."""
    prepend, decoders = "never", _FALLBACK_DECODERS
    if settings.flag("add_prefix_space", True):
        prepend = "always" if settings.flag("legacy", False) else "first"
        decoders = [*decoders, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(prepend, split=False),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _FALLBACK_BPE,
    }


def _code_llama(settings: Config, stored: Json) -> Json:
    usual = llama_components(Config({}, settings.source), stored)
    prepend = "first" if settings.flag("add_prefix_space", True) else "never"
    return usual | {"pre_tokenizer": _metaspace(prepend, split=False), "model": _with_unknown(stored)}


def _gemma(settings: Config, stored: Json) -> Json:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": _split_at(" ", "MergedWithPrevious"),
        "decoder": {"type": "Sequence", "decoders": _FALLBACK_DECODERS},
        "model": _with_unknown(stored),
    }


def _clip(settings: Config, stored: Json) -> Json:
    normalizers = [{"type": "NFC"}, _replace(r"\s+", " "), {"type": "Lowercase"}]
    words = [split_step(CLIP_WORDS) | {"behavior": "Removed", "invert": True}, byte_level_step()]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "decoder": byte_level_step(),
        "model": PLAIN_BPE | {"end_of_word_suffix": "</w>", "unk_token": _END},
    }


def _siglip(settings: Config, stored: Json) -> Json:
    """The class drops all ASCII punctuation, where its published tokenizer.json keeps a few marks."""
    cleaning = [_replace(r"[!-/:-@\[-`{-~]", ""), _replace(r"[\s▁]+", " ")]
    others = [step for step in steps(stored["normalizer"]) if step["type"] != "Lowercase"]
    lowering = [{"type": "Lowercase"}] if settings.flag("do_lower_case", True) else []
    return {"normalizer": {"type": "Sequence", "normalizers": [*lowering, *cleaning, *others]}}


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _with_unknown(stored: Json) -> Json:
    return _FALLBACK_BPE | {"unk_token": stored["model"].get("unk_token")}


def _tokens(**by_role: Any) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in by_role.items()}


_END = "<|endoftext|>"
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_LLAMA_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_LSTRIP_MASK = _tokens(mask={"content": "<mask>", "lstrip": True})
_GPT2_TOKENS = _tokens(bos=_END, eos=_END, unk=_END)
_GEMMA_TOKENS = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_INFILL_TOKENS = _tokens(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>")

GENERIC = TokenizerClass()
_BERT = TokenizerClass("WordPiece", _bert, _BERT_TOKENS, "bert", gives_token_types=True)
_ROBERTA = TokenizerClass("byte-level BPE", _roberta, _ROBERTA_TOKENS, "roberta")
_GPT2 = TokenizerClass("byte-level BPE", _gpt2, _GPT2_TOKENS)
# By the class's name without "Tokenizer" or "TokenizerFast".
CLASSES = {
    **dict.fromkeys(("PreTrained", "TokenizersBackend", "PythonBackend", "Bloom"), GENERIC),
    **dict.fromkeys(("Bert", "ConvBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"), _BERT),
    **dict.fromkeys(("DPRContextEncoder", "DPRQuestionEncoder"), _BERT),
    **dict.fromkeys(("Roberta", "Bart", "LED", "Longformer", "Mvp"), _ROBERTA),
    **dict.fromkeys(("GPT2", "CodeGen"), _GPT2),
    "Camembert": TokenizerClass("Unigram", _xlm_roberta, _ROBERTA_TOKENS | _LSTRIP_MASK, "xlm-roberta"),
    "CLIP": TokenizerClass("byte-level BPE", _clip, _GPT2_TOKENS | _tokens(bos="<|startoftext|>", pad=_END), "bos eos"),
    "CodeLlama": TokenizerClass("BPE", _code_llama, _LLAMA_TOKENS | _INFILL_TOKENS, "bos"),
    "DistilBert": _BERT._replace(gives_token_types=False),
    "Gemma": TokenizerClass("BPE", _gemma, _GEMMA_TOKENS),
    "GPTNeoX": TokenizerClass("byte-level BPE", _gpt_neox, _GPT2_TOKENS | _tokens(pad="<|padding|>"), "none"),
    "Llama": TokenizerClass("BPE", llama_components, _LLAMA_TOKENS),
    "MPNet": TokenizerClass("WordPiece", _bert, _ROBERTA_TOKENS | _LSTRIP_MASK | _tokens(unk="[UNK]"), "roberta"),
    "Qwen2": TokenizerClass(
        "byte-level BPE", _qwen2, _tokens(eos=_END, unk=_END, pad=_END), resets_special_tokens=True
    ),
    "Whisper": _GPT2,
    "Qwen3_5": TokenizerClass(
        "byte-level BPE", partial(_qwen2, pattern=QWEN3_5_WORDS), _tokens(eos=_END, unk=_END, pad=_END)
    ),
    "Siglip": TokenizerClass(
        "Unigram", _siglip, _tokens(eos="</s>", unk="<unk>", pad="</s>"), "eos", unused_tokens=("<pad>",)
    ),
    "XLMRoberta": TokenizerClass("Unigram", _xlm_roberta, _ROBERTA_TOKENS, "xlm-roberta"),
}
# The class of a folder that names none. Any other model type has the generic one.
_DEFAULT_CLASSES = {
    "bert": "Bert",
    "camembert": "Camembert",
    "clip": "CLIP",
    "distilbert": "Bert",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma"),
    "gpt2": "GPT2",
    "gte": "XLMRoberta",
    "mpnet": "MPNet",
    "nomic_bert": "Bert",
    "qwen3": "Qwen2",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_moe": "Qwen2",
    "roberta": "Roberta",
    "siglip": "Siglip",
    "whisper": "Whisper",
    "xlm-roberta": "XLMRoberta",
}
# For these model types, transformers disregards the class that the folder names.
_FORCED_CLASSES = {
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "modernbert", "phi3"), "PreTrained"),
    **dict.fromkeys(("ministral3", "mistral", "mistral3", "mixtral"), "PreTrained"),
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
}


def class_name(config: Config, settings: Config, *, has_tokenizer_json: bool) -> str:
    """The class that AutoTokenizer would choose, as `CLASSES` would name it."""
    model_type = config.text("model_type")
    declared = settings.text("tokenizer_class", config.text("tokenizer_class", ""))
    if model_type in _FORCED_CLASSES and (has_tokenizer_json or not declared):
        return _FORCED_CLASSES[model_type]
    if has_tokenizer_json and _is_own_class(declared, settings):
        return "PreTrained"
    return declared.removesuffix("Fast").removesuffix("Tokenizer") or _DEFAULT_CLASSES.get(model_type, "PreTrained")


def _is_own_class(name: str, settings: Config) -> bool:
    """Whether `auto_map` puts the class in the checkpoint's own code. transformers then uses the generic one."""
    stem = name.removesuffix("Fast")
    return bool(stem) and stem.removesuffix("Tokenizer") not in CLASSES and stem in str(settings.values.get("auto_map"))

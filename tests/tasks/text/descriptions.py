"""Small tokenizer.json files of each kind, and folders that pair them with transformers' classes and settings."""

import json
import string

from tests.tasks import scripted
from tests.tasks.folders import BERT_VOCAB, TOKENIZER

TEXTS = ["the Cat sat.", " a", "a  b \n", "cafe\u0301 123 é", "a<s>b </s> c <mask> [MASK]x", "a <go> b<go>c <end> Tide"]
PAIR = ("the cat", " sat </s> a")
BERT_NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None}


def token(content, index=None, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"content": content, **usual, **flags} | ({} if index is None else {"id": index})


def describe(model, specials, **components):
    """In the library's own order, with the vocabulary last."""
    tokens = [entry if isinstance(entry, str) else entry[0] for entry in model["vocab"]]
    return {
        "version": "1.0",
        "added_tokens": [token(text, tokens.index(text)) for text in specials],
        **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder")),
        **components,
        "model": model,
    }


def word_pieces(**components):
    vocab = {text: index for index, text in enumerate([*BERT_VOCAB, "<s>", "</s>", "<pad>", "<mask>", "##a"])}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": vocab}
    usual = {
        "normalizer": BERT_NORMALIZER | {"lowercase": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    }
    return describe(model, BERT_VOCAB[:5], **usual | components)


def byte_level(prefix_space=False, **components):
    shown = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    alphabet = [chr(code) for code in (*shown, *range(256, 512 - len(shown)))]
    merges = [["Ġ", "ð"], ["©", "Ã"]]  # these end within a character
    merges += [["Ġ", "a"], ["Ġ", "Ġ"], ["a", "a"], ["1", "2"], ["1", "1"], ["t", "h"]]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    vocab = {text: index for index, text in enumerate([*alphabet, *map("".join, merges), *specials])}
    step = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
    model = {"type": "BPE", "unk_token": None, "vocab": vocab, "merges": merges}
    return describe(model, specials, **{"pre_tokenizer": step, "decoder": step} | components)


def unigram(**components):
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*specials, "▁", "▁a", "▁the", "▁cat", "aa", "aaa", *string.ascii_lowercase, *"123."]
    model = {
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [[piece, -1.0 - index / 64] for index, piece in enumerate(pieces)],
    }
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return describe(model, specials, **{"pre_tokenizer": step, "decoder": step} | components)


def old_llama():
    """Llama 2's, which marks spaces in its normaliser."""
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return scripted.sentencepiece() | {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}


def recipe(model_type, description, name=None, files=None, **settings):
    settings |= {"tokenizer_class": f"{name}Tokenizer"} if name else {}
    return {"config.json": {"model_type": model_type}, "tokenizer.json": description, TOKENIZER: settings} | (
        files or {}
    )


NEXT_ID = len(byte_level()["model"]["vocab"])
LISTED = {str(NEXT_ID): token("<go>", lstrip=True), str(NEXT_ID + 1): token("Tide", special=False)}
OLDER_FILES = {
    "added_tokens.json": {"<go>": NEXT_ID, "Tide": NEXT_ID + 1},
    "special_tokens_map.json": {"eos_token": "<go>", "additional_special_tokens": ["<end>"]},
}
MASK = {"__type": "AddedToken", **token("<go>", lstrip=True, rstrip=True)}

FOLDERS = {
    "bert rebuilt": recipe("bert", word_pieces(normalizer=None, post_processor=None)),
    "bert cased": recipe("bert", word_pieces(), do_lower_case=False, strip_accents=True),
    "bert by another name": recipe("bert", word_pieces(pre_tokenizer={"type": "Whitespace"}), "Electra"),
    "bert without types": recipe("bert", word_pieces(), "DistilBert", clean_up_tokenization_spaces=True),
    "bert generic": recipe("bert", word_pieces(normalizer=None), tokenizer_class="PreTrainedTokenizerFast"),
    "bert with its own ends": recipe("bert", word_pieces(), cls_token="<s>", sep_token="</s>", unk_token="."),
    "mpnet": recipe("mpnet", word_pieces()),
    "modernbert is generic": recipe("modernbert", word_pieces(normalizer=None), "Bert"),
    "roberta": recipe("roberta", byte_level(prefix_space=True)),
    "roberta prefix space": recipe("roberta", byte_level(), add_prefix_space=True),
    "gpt2 prefix space": recipe("gpt2", byte_level(), add_prefix_space=True, add_bos_token=True),
    "gpt neox": recipe("llama", byte_level(), "GPTNeoX"),
    "qwen2 is forced": recipe("qwen2", byte_level(), "Llama"),
    "qwen3": recipe("qwen3", byte_level(), added_tokens_decoder=LISTED, eos_token="<go>"),
    "llama": recipe("llama", old_llama(), "Llama"),
    "llama legacy": recipe("llama", old_llama(), "Llama", legacy=True),
    "llama without prefix": recipe("llama", old_llama(), "Llama", add_prefix_space=False),
    "llama byte level": recipe("llama", byte_level(), "Llama"),
    "llama without a class": recipe("llama", old_llama()),
    "mistral is generic": recipe("mistral", old_llama(), "Llama", legacy=False),
    "mixtral is generic": recipe("mixtral", old_llama(), "Llama", legacy=False),
    "granitemoe is generic": recipe("granitemoe", byte_level(prefix_space=True), "GPT2"),
    "qwen3_moe without a class": recipe("qwen3_moe", byte_level(prefix_space=True)),
    "gemma3 without a class": recipe("gemma3_text", old_llama()),
    "phi3 is generic": recipe("phi3", old_llama(), "Llama", legacy=False),
    "code llama": recipe("llama", old_llama(), "CodeLlama", legacy=True),
    "gemma": recipe("llama", old_llama(), "Gemma"),
    "xlm-roberta": recipe("xlm-roberta", unigram(normalizer={"type": "Lowercase"})),
    "xlm-roberta without prefix": recipe("bert", unigram(), "XLMRoberta", add_prefix_space=False),
    "camembert": recipe("camembert", unigram()),
    "listed tokens": recipe("llama", byte_level(), added_tokens_decoder=LISTED),
    "older files": recipe("gpt2", byte_level(), files=OLDER_FILES),
    "older files replaced": recipe("llama", byte_level(), files=OLDER_FILES, added_tokens_decoder={}),
    "new special tokens": recipe("llama", byte_level(), pad_token="<end>", mask_token=MASK),
    "named special tokens": recipe("llama", byte_level(), go_token="<go>", extra_special_tokens={"end_token": "<end>"}),
}


def write(folder, files):
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder

"""Holds on whichever of tokenizers 0.2x and 1.x is installed."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import warpnet as wn
from tests.tasks import folders, scripted
from tests.tasks.folders import BERT_VOCAB, LONG, PAIRS, TEXTS, TOKENIZER, make_folder
from warpnet.checkpoint import Checkpoint
from warpnet.tasks.layout import optional_config
from warpnet.tasks.text.tokenizer import Tokenizer, TokenizerOptions
from warpnet.tasks.text.vocabulary import load_tokenizer

CLS, SEP, A, B, CAT = (BERT_VOCAB.index(token) for token in ("[CLS]", "[SEP]", "a", "b", "cat"))
SPECIALS = {"cls": ["[CLS]", CLS], "sep": ["[SEP]", SEP]}
POST_PROCESSORS = {
    "bert": {"type": "BertProcessing", **SPECIALS},
    "roberta": {"type": "RobertaProcessing", **SPECIALS, "trim_offsets": True, "add_prefix_space": False},
    "none": None,
}
NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
TRUNCATION = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}


def description(style="bert", **others):
    """The contents of a tokenizer.json."""
    vocab = {token: index for index, token in enumerate(BERT_VOCAB)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": POST_PROCESSORS[style],
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "[UNK]"},
        **others,
    }


def library(*args, **others):
    return tokenizers.Tokenizer.from_str(json.dumps(description(*args, **others)))


def tokens(folder, texts):
    checkpoint = Checkpoint(folder)
    tokenizer = load_tokenizer(checkpoint, optional_config(checkpoint, TOKENIZER), lowercase=False)
    return [row.ids for row in tokenizer.encode(texts, 1000).rows]


@pytest.mark.parametrize("name", folders.TOKENIZERS)
def test_vocabulary_files_give_autotokenizers_ids(tmp_path, answers, name):
    rows = tokens(make_folder(tmp_path, **folders.TOKENIZERS[name]), TEXTS + PAIRS[:2])
    assert np.concatenate(rows).tolist() == answers[f"tokenize/{name}"].tolist()


def test_gpt2s_vocabulary_files_encode_and_decode(load):
    end, vocab = "<|endoftext|>", folders.BPE_VOCAB
    files = {"vocab.json": {end: len(vocab)}, TOKENIZER: {"tokenizer_class": "GPT2Tokenizer"}}
    tokenizer = load(base="decoders/gpt2", files=files)._encoder.tokenizer
    ids = tokenizer.ids(f"the cat é{end}", special_tokens=True)
    assert ids == [*map(vocab.index, ["the", "Ġcat", "Ġ", "Ã", "©"]), len(vocab)]
    assert tokenizer.decode(ids) == "the cat é"


def test_stored_padding_and_truncation_are_ignored(tmp_path):
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    make_folder(tmp_path, files={"tokenizer.json": description(padding=padding, truncation=TRUNCATION)})
    assert tokens(tmp_path, ["a", "b " * 20]) == [[CLS, A, SEP], [CLS, *[B] * 20, SEP]]


def test_the_post_processor_alone_adds_special_tokens(tmp_path):
    flags = {"add_bos_token": True, "add_eos_token": True, "bos_token": "[CLS]", "eos_token": "[SEP]"}
    make_folder(tmp_path, files={"tokenizer.json": description("none"), TOKENIZER: flags})
    assert tokens(tmp_path, ["a"]) == [[A]]
    with pytest.raises(wn.InputError, match="input 1 has no tokens"):
        wn.load(tmp_path, "cpu").embed(["a", ""])


def test_berts_settings_overrule_its_normalizer(tmp_path):
    cased = description(normalizer={**NORMALIZER, "lowercase": False})
    assert tokens(make_folder(tmp_path, files={"tokenizer.json": cased}), ["Cat"]) == [[CLS, CAT + 1, SEP]]
    assert tokens(make_folder(tmp_path, files={TOKENIZER: {"do_lower_case": True}}), ["Cat"]) == [[CLS, CAT, SEP]]


@pytest.mark.parametrize(
    ("key", "value"), [("split_special_tokens", True), ("tokenizer_class", "BertJapaneseTokenizer")]
)
def test_a_setting_that_would_give_other_tokens_is_refused(load, key, value):
    with pytest.raises(wn.UnsupportedError, match=key):
        load(files={"tokenizer.json": description(), TOKENIZER: {key: value}})


def test_pair_types():
    (row,) = Tokenizer(library()).encode([("a", "b")], 8).rows
    assert (row.ids, row.type_ids) == ([CLS, A, SEP, B, SEP], [0, 0, 0, 1, 1])


words = st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=14).map(" ".join)


@settings(max_examples=300)
@given(words | st.tuples(words, words), st.integers(6, 20), st.sampled_from(list(POST_PROCESSORS)), st.booleans())
def test_cuts_as_the_library_does(text, limit, style, left):
    reference = library(style, truncation={**TRUNCATION, "max_length": limit, "direction": "Left" if left else "Right"})
    (expected,) = (reference.compile() if hasattr(reference, "compile") else reference).encode_batch([text])
    tokenizer = Tokenizer(library(style), options=TokenizerOptions(cut_left=left))
    (row,), lengths, cut = tokenizer.encode([text], limit)
    assert (row.ids, row.type_ids, lengths) == (expected.ids, expected.type_ids, [len(expected)])
    assert cut == (tokenizer.encode([text], 100).lengths[0] > limit)


def test_one_warning_counts_the_inputs_cut(bert):
    exactly_full = "a " * (bert.max_length - 2)
    with pytest.warns(wn.TruncationWarning, match="2 inputs were cut to the model's limit of 40") as caught:
        bert.embed([LONG, "cat", exactly_full, exactly_full + "a"])
    (warning,) = caught
    assert warning.message.count == 2 and warning.filename == __file__
    assert isinstance(warning.message, wn.WarpNetWarning)


@pytest.mark.filterwarnings("ignore::warpnet.TruncationWarning")
def test_eight_threads_each_get_their_own_limit(bert):
    limits = list(range(5, 13)) * 5
    with ThreadPoolExecutor(8) as pool:
        vectors = list(pool.map(lambda limit: bert.embed("a " * 30, max_length=limit), limits))
    assert_allclose(vectors, bert.embed([[CLS, *[A] * (limit - 2), SEP] for limit in limits]), atol=1e-5)


def test_a_lone_surrogate_is_reported_with_its_index(bert):
    for call in (bert.embed, bert.classify, lambda texts: bert.rerank("a", texts)):
        with pytest.raises(wn.InputError, match=r"input 2 holds the lone surrogate '\\ud800'") as caught:
            call(["a", "b", "c\ud800"])
        assert caught.value.index == 2
    with pytest.raises(wn.InputError, match="input 0"):
        bert.embed("\ud800")


def test_a_token_beyond_the_weights_is_refused(load):
    model = load(files={"added_tokens.json": {"xx": 46, "yy": 47, "zz": 48}})
    assert model.embed("xx").shape == (64,)
    with pytest.raises(wn.InputError, match=r"input 1 has token id 48.*tokenizer"):
        model.embed(["a", "zz"])


@pytest.mark.parametrize(("file", "message"), [(None, "only token ids"), ("tokenizer.model", "has tokenizer.model")])
def test_without_a_tokenizer_ids_work_and_text_names_the_cure(tmp_path, file, message):
    (make_folder(tmp_path) / "vocab.txt").unlink()
    if file:
        (tmp_path / file).write_bytes(b"pieces")
    model = wn.load(tmp_path, "cpu")
    assert model.embed([CLS, A, SEP]).shape == (64,)
    with pytest.raises(wn.WarpNetError, match=f"{message}.*save_pretrained"):
        model.embed("a")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("tokenizer.json", "{", "tokenizer.json"),
        ("tokenizer.json", '{"model": {"type": "Other"}}', "tokenizer.json"),
        ("vocab.txt", "a\nb\n", r"lacks the cls token '\[CLS\]'"),
    ],
)
def test_a_damaged_tokenizer_is_named(tmp_path, file, text, message):
    (make_folder(tmp_path) / file).write_text(text)
    with pytest.raises(wn.CheckpointError, match=message):
        wn.load(tmp_path, "cpu")


def character_map(size):
    """A normaliser whose table has `size` entries. The library panics at a byte beyond them."""
    table = (4 * size).to_bytes(4, "little") + bytes(4 * size)
    return {"normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}}


def test_a_panic_while_loading_names_the_file(load_scripted):
    with pytest.raises(wn.CheckpointError, match=r"tokenizer\.json .*index out of bounds"):
        load_scripted({"tokenizer.json": character_map(0)})


def test_a_panic_while_encoding_names_the_file_and_the_input(load_scripted):
    model = load_scripted({"tokenizer.json": character_map(128)})
    for call in (model.embed, model.generate_batch):
        for text in ("é", "a " * 2000 + "é"):
            with pytest.raises(wn.CheckpointError, match=r"input 1 .*tokenizer\.json .*index out of bounds"):
                call(["a", text])
    assert model.generate("g").text == "xENDyz"


@pytest.mark.parametrize(("content", "stop"), [("a", 4_000_000_000), ("z", 2)], ids=["at once", "in a reply"])
def test_a_panic_while_decoding_names_the_file_and_spares_the_model(load_scripted, content, stop):
    strip = {"type": "Strip", "content": content, "start": 0, "stop": stop}
    model = load_scripted({"tokenizer.json": {"decoder": strip}})
    for call in (model.generate, lambda prompt: list(model.stream(prompt))):
        with pytest.raises(wn.CheckpointError, match=r"tokenizer\.json fail to decode .*index out of bounds"):
            call("g")
    if content == "z":
        assert model.generate("l", max_new_tokens=2).token_ids == scripted.ids("m", "l")


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])
def test_what_is_no_fault_of_the_file_passes_through(kind):
    class Interrupted:
        def encode(self, *_, **__):
            raise kind

        decode = encode

    tokenizer = Tokenizer(library())
    tokenizer._source = Interrupted()
    with pytest.raises(kind):
        tokenizer.encode(["a"], 8)
    with pytest.raises(kind):
        tokenizer.decode([A])


def test_a_bert_may_have_a_short_unigram_vocabulary_with_its_own_padding(load):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁the", "▁cat", "s"]
    described = description(
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        post_processor={"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
        model={"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in pieces], "byte_fallback": False},
    )
    model = load(
        files={"tokenizer.json": described, TOKENIZER: {"pad_token": "<pad>"}, "config.json": {"pad_token_id": 0}}
    )
    rows = [[0, 4, 5, 6, 2], [0, 5, 2]]
    expected = [model.forward(ids).numpy().mean(0) for ids in rows]
    assert_allclose(model.embed(["the cats", "cat"]), expected, atol=1e-5)
    assert_allclose(model.embed(rows), expected, atol=1e-5)
    with pytest.raises(wn.InputError, match=r"input 1 .*pad"):
        model.embed([rows[0], [*rows[1], 1, 1]])


AWKWARD = [
    "Café naïve e\u0301 ﬁ",
    "12345 3.14",
    "  spaces  around  ",
    "a  1",
    "日本語 🌞\r\n\tx",
    "a [MASK] <mask> </s>",
]


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "google-bert/bert-base-cased",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_tokenizers_give_autotokenizers_ids(name):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    assert tokens(Checkpoint.open(name).folder, AWKWARD) == reference(AWKWARD)["input_ids"]


@pytest.mark.hub
def test_tokenizer_json_wins_where_autotokenizer_differs():
    """AutoTokenizer splits the two spaces."""
    folder = Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    vocab = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    assert tokens(folder, ["a  1"]) == [[vocab[piece] for piece in ("a", "ĠĠ", "1")]]

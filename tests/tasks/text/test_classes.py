"""Each of transformers' tokenizer classes gives AutoTokenizer's ids, token types, text and special tokens."""

import json
from contextlib import nullcontext

import pytest

import warpnet as wn
from tests.tasks.folders import TOKENIZER
from tests.tasks.text import descriptions
from tests.tasks.text.descriptions import BERT_NORMALIZER, FOLDERS, PAIR, TEXTS, recipe, token, word_pieces
from warpnet.checkpoint import Checkpoint
from warpnet.tasks.layout import optional_config
from warpnet.tasks.text.tokenizer_classes import split_step
from warpnet.tasks.text.vocabulary import load_tokenizer

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")


def build(folder, files):
    checkpoint = Checkpoint(descriptions.write(folder, files))
    return load_tokenizer(checkpoint, optional_config(checkpoint, TOKENIZER), lowercase=False)


@pytest.mark.parametrize("sorted_keys", [False, True])
@pytest.mark.parametrize("name", FOLDERS)
def test_matches_autotokenizer(tmp_path, answers, name, sorted_keys):
    dropped = pytest.warns(wn.WarpNetWarning, match=r"'added_tokens_decoder' in .* lacks \['<s>'")
    with dropped if name == "qwen3" else nullcontext():
        tokenizer = build(tmp_path, json.loads(json.dumps(FOLDERS[name], sort_keys=sorted_keys)))
    ids, (pair,) = tokenizer.many_ids(TEXTS, special_tokens=True), tokenizer.encode([PAIR], 100).rows
    assert json.loads(answers[f"classes/{name}"].tobytes()) == {
        "ids": ids,
        "pair": pair.ids,
        "types": pair.type_ids if tokenizer.options.gives_token_types else None,
        "texts": list(map(tokenizer.decode, ids)),
        "special": tokenizer.options.special_tokens,
    }


def test_a_cased_tokenizer_that_transformers_lowercases_is_warned_of(tmp_path):
    with pytest.warns(wn.WarpNetWarning, match="does not set 'do_lower_case'"):
        tokenizer = build(tmp_path, recipe("bert", word_pieces(normalizer=BERT_NORMALIZER | {"lowercase": False})))
    assert tokenizer.ids("Cat", special_tokens=False) == [tokenizer.token_id("cat")]


def test_a_token_listed_with_an_id_that_it_cannot_have_is_warned_of(tmp_path):
    with pytest.warns(wn.WarpNetWarning, match="added token '<go>' is listed with id 99, but has id 51"):
        build(tmp_path, recipe("bert", word_pieces(), added_tokens_decoder={"99": token("<go>")}))


def test_the_stored_truncation_side_is_the_default(tmp_path):
    truncation = {"direction": "Left", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    assert build(tmp_path, recipe("bert", word_pieces(truncation=truncation))).options.cut_left


@pytest.mark.parametrize(("fixed", "pieces"), [(False, ["12"]), (True, ["1", "2"])])
def test_fix_mistral_regex(tmp_path, fixed, pieces):
    bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    words = {"type": "Sequence", "pretokenizers": [split_step(r"\S+"), bytes_only]}
    tokenizer = build(
        tmp_path, recipe("mistral", descriptions.byte_level(pre_tokenizer=words), fix_mistral_regex=fixed)
    )
    assert list(map(tokenizer.token, tokenizer.ids("12", special_tokens=False))) == pieces


def test_add_bos_token_applies_to_vocabulary_files(load):
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>", "unk_token": "<unk>"}
    model = load(base="decoders/gpt2", files={TOKENIZER: settings})
    assert model.tokenize("the") == [0, *model.tokenize("the", special_tokens=False)]


@pytest.mark.parametrize(
    ("files", "key"),
    [
        (recipe("bert", word_pieces(), "Herbert"), "tokenizer_class"),
        (recipe("qwen2", descriptions.byte_level(), add_prefix_space=True), "add_prefix_space"),
    ],
)
def test_refused_by_name(tmp_path, files, key):
    with pytest.raises(wn.UnsupportedError, match=key):
        build(tmp_path, files)


def test_a_class_of_the_checkpoints_own_runs_as_the_generic_one(tmp_path_factory):
    own = recipe("bert", word_pieces(), "Own", auto_map={"AutoTokenizer": ["own.OwnTokenizer", None]})
    generic = build(tmp_path_factory.mktemp("generic"), recipe("bert", word_pieces(), "PreTrained"))
    with pytest.warns(wn.WarpNetWarning, match="auto_map"):
        tokenizer = build(tmp_path_factory.mktemp("own"), own)
    assert tokenizer.many_ids(TEXTS, special_tokens=True) == generic.many_ids(TEXTS, special_tokens=True)

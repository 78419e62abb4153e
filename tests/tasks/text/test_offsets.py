"""Tokens are placed where tokenizers 0.2x places them, under either version of that library."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import warpnet as wn
from tests.tasks.encode.heads import ANSWERS
from tests.tasks.text.located import FOLDERS, TEXTS
from tests.tasks.text.test_classes import build
from warpnet.tasks.text.offsets import Locator


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp("tokenizer"), files) for name, files in FOLDERS.items()}


def locate(tokenizer, text):
    return Locator(tokenizer).locate(text, tokenizer.ids(text, special_tokens=False), 0)


def pieces(tokens):
    return [tokens.text[start:end] for start, end in zip(tokens.starts, tokens.ends, strict=True)]


@pytest.mark.parametrize("name", FOLDERS)
def test_matches_the_library(tokenizers, name):
    tokenizer, stored = tokenizers[name], json.loads(load_file(ANSWERS)[f"offsets/{name}"].tobytes())
    for text, (ids, offsets) in zip(TEXTS, stored, strict=True):
        tokens = Locator(tokenizer).locate(text, ids, 0)
        for place, (start, end) in enumerate(offsets):
            piece, found = text[start:end], tokens.span(place, place + 1)
            if not tokenizer.token(ids[place]).strip("▁Ġ"):
                assert not tokens.has_text(place)
            elif piece.strip():
                assert found == (end - len(piece.lstrip()), start + len(piece.rstrip())), (text, place)


def test_characters_that_are_composed_stay_together(tokenizers):
    tokens = locate(tokenizers["composing"], "e\u0301a\u0301\u0323 \u1112\u1161\u11ab!")
    assert list(dict.fromkeys(filter(None, pieces(tokens)))) == ["e\u0301", "a\u0301\u0323", "\u1112\u1161\u11ab", "!"]


def test_an_unknown_token_may_start_within_a_character(tokenizers):
    tokens = locate(tokenizers["compatibility forms"], "½a ﬁ\u0301aa")  # "1", a slash, "2"; "f", an accented "i"
    assert list(filter(None, pieces(tokens))) == ["½", "½", "½", "a", "ﬁ", "ﬁ\u0301", "aa"]


@pytest.mark.parametrize("name", FOLDERS)
@given(text=st.text("aath e.#\n\u00a0\u0301\u0323\u200b\x1cΣİﬁ¨▁猫🎉") | st.text())
def test_any_text_is_placed_in_order(tokenizers, name, text):
    tokens = locate(tokenizers[name], text)
    assert tokens.starts == sorted(tokens.starts)
    covered = {place for span in zip(tokens.starts, tokens.ends, strict=True) for place in range(*span)}
    assert {place for place, letter in enumerate(text) if letter.isascii() and letter.isalnum()} <= covered


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("uncased", ["cats", ",", "1", "猫", "犬"]),
        ("byte level", ["cats", ",", "1", "猫", "犬"]),
        ("unigram", ["cats,", "1", "猫犬"]),  # whose unknown characters are one token
    ],
)
def test_words(tokenizers, name, expected):
    tokens, locator = locate(tokenizers[name], "cats, 1 猫犬"), Locator(tokenizers[name])
    edges = [place for place in range(len(tokens.ids) + 1) if not locator.continues_word(tokens, place)]
    assert [tokens.text[slice(*tokens.span(*word))] for word in pairwise(edges)] == expected


def test_tokens_that_do_not_spell_the_text_are_refused(tokenizers):
    tokenizer = tokenizers["uncased"]
    with pytest.raises(wn.UnsupportedError, match="input 3 has tokens that do not spell its text"):
        Locator(tokenizer).locate("a b c", tokenizer.ids("a c", special_tokens=False), 3)

"""Pieces join to the library's own decoding, and stop strings are found wherever the pieces break."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.tasks import scripted
from tests.tasks.text.descriptions import byte_level
from warpnet.tasks.text.detokenizer import Detokenizer, IncrementalDetokenizer, StopFilter
from warpnet.tasks.text.tokenizer import Tokenizer


def build(description):
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)))
    return tokenizer, Detokenizer(tokenizer, 300)


PLAIN = scripted.sentencepiece()
KINDS = {
    "byte level": build(byte_level()),
    "byte fallback": build(PLAIN),
    "metaspace": build(PLAIN | {"decoder": PLAIN["pre_tokenizer"]}),
    "no decoder": build(PLAIN | {"decoder": None}),
}
TEXTS = st.lists(st.sampled_from([*"ab \n🌞é\ufffd", "<|end|>"]), max_size=8).map("".join)


def pieces(detokenizer, ids, within):
    writer = IncrementalDetokenizer(detokenizer, within)
    return [*map(writer.add, ids), writer.finish()]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(TEXTS)
def test_pieces_join_to_the_full_decode(kind, text):
    tokenizer, detokenizer = KINDS[kind]
    ids, before = tokenizer.ids(text, special_tokens=True), tokenizer.ids("ab", special_tokens=False)
    assert "".join(pieces(detokenizer, ids, False)) == tokenizer.decode(ids)
    assert tokenizer.decode(before) + "".join(pieces(detokenizer, ids, True)) == tokenizer.decode(before + ids)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(st.lists(st.integers(0, 12) | st.integers(0, 299), max_size=10), st.booleans())
def test_pieces_of_any_tokens_join_to_the_text(kind, ids, within):
    detokenizer = KINDS[kind][1]
    assert "".join(pieces(detokenizer, ids, within)) == detokenizer.text(ids, within)


def test_an_unfinished_character_spares_the_one_before():
    assert KINDS["byte fallback"][1].text(scripted.ids("<0x0A>", scripted.SUN[0]), True) == "\n\ufffd"


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_replacement_characters_are_not_held_back(kind):
    tokenizer, detokenizer = KINDS[kind]
    whole = tokenizer.ids("\ufffd", special_tokens=False)[-3:]
    assert pieces(detokenizer, whole * 50, True) == ["", "", "\ufffd"] * 50 + [""]
    assert pieces(detokenizer, whole[-1:] * 50, True) == ["\ufffd"] * 50 + [""]  # a byte that starts no character
    assert pieces(detokenizer, whole[:1] * 50, True) == [""] + ["\ufffd"] * 50  # one that only starts one


def test_a_decoder_that_looks_back_is_refused():
    with pytest.raises(wn.UnsupportedError, match="decoder in tokenizer"):
        build(PLAIN | {"decoder": {"type": "BPEDecoder", "suffix": "a"}})


@settings(max_examples=300)
@given(st.lists(st.text("ab.", max_size=3), max_size=8), st.lists(st.text("ab.", min_size=1, max_size=4), min_size=1))
def test_a_stop_filter_passes_all_that_it_safely_can(parts, stops):
    stop_filter, seen, passed = StopFilter(stops), "", ""
    for part in parts:
        seen, passed = seen + part, passed + stop_filter.add(part)
        if places := [seen.index(stop) for stop in stops if stop in seen]:
            assert (stop_filter.stopped, passed) == (True, seen[: min(places)])
            return
        safe = next(end for end in range(len(seen) + 1) if any(stop.startswith(seen[end:]) for stop in stops))
        assert (stop_filter.stopped, passed, stop_filter.held) == (False, seen[:safe], seen[safe:])

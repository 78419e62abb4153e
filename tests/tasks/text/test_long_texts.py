"""A long text gives the ids that the library's own truncation gives, for work that follows what is kept."""

import json
import random
from functools import cache

import pytest
import tokenizers

import warpnet as wn
from tests.tasks import folders, scripted
from tests.tasks.text import descriptions
from warpnet.tasks.text.tokenizer import Tokenizer, TokenizerOptions

KINDS = {
    "word pieces": descriptions.word_pieces(),
    "byte level": descriptions.byte_level(),
    "unigram": descriptions.unigram(),
    "sentencepiece": scripted.sentencepiece(),
}


def prose(seed, words):
    return " ".join(random.Random(seed).choices(["the", "cat", "a", "b.", "é", "12", "\n", "</s>", "[SEP]"], k=words))


PROSE, RUN = prose(0, 3000), 40_001
TEXTS = [
    PROSE,
    "a" * RUN,
    "b " + "1" * RUN + " c",
    " " * RUN + PROSE + "\n" * RUN,
    "cat" + "\0" * RUN + "s " + PROSE,
    "the " + "🌞" * RUN + " cat",
    ("cat" + " " * 9000) * 7,
]
PAIRS = [
    ("cat", PROSE),
    (PROSE, "cat"),
    (PROSE, PROSE),
    (PROSE, PROSE + " a"),
    (PROSE + " a", PROSE),
    (prose(1, 200), PROSE),
    (prose(2, 12_000), prose(3, 12_500)),
    (prose(4, 300) + " " * 5000, prose(5, 400)),
]


@cache
def library(kind, **truncation):
    stored = {"strategy": "LongestFirst", "stride": 0, **truncation} if truncation else None
    return tokenizers.Tokenizer.from_str(json.dumps(KINDS[kind] | {"truncation": stored}))


@pytest.mark.parametrize("side", ["Right", "Left"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_those_of_the_whole_text(kind, side):
    tokenizer = Tokenizer(library(kind), options=TokenizerOptions(cut_left=side == "Left"))
    whole = {text: tokenizer.ids(text, special_tokens=False) for pair in PAIRS for text in pair}
    for limit in (20, 21):  # so that a pair has an odd token to share out
        for pair, row in zip(PAIRS, tokenizer.encode(PAIRS, limit).rows, strict=True):
            (expected,) = tokenizer.encode([pair], 10**6).rows
            first, second = whole[pair[0]], whole[pair[1]]
            sizes = [len(first), len(second)]
            for _ in range(len(expected) - limit):
                sizes[0 if sizes[0] > sizes[1] or (sizes[0] == sizes[1] and len(first) <= len(second)) else 1] -= 1
            kept = [
                ids[-size:] if side == "Left" else ids[:size] for ids, size in zip((first, second), sizes, strict=True)
            ]
            specials = tokenizer._pair.special_ids
            assert row.ids == [*specials[0], *kept[0], *specials[1], *kept[1], *specials[2]]
    reference = library(kind, direction=side, max_length=20)
    reference = reference.compile() if hasattr(reference, "compile") else reference
    rows, _, cut = tokenizer.encode(TEXTS, 20)
    assert [row.ids for row in rows] == [row.ids for row in reference.encode_batch(TEXTS)]
    assert cut == sum(len(ids) > 20 for ids in tokenizer.many_ids(TEXTS, special_tokens=True))


@pytest.mark.parametrize("kind", KINDS)
def test_counting_in_blocks(kind):
    tokenizer, text = Tokenizer(library(kind)), prose(6, 20_000)
    assert tokenizer.count(text, 10**9, special_tokens=True) == len(tokenizer.ids(text, special_tokens=True))
    assert tokenizer.count(text, 50, special_tokens=True) == 50


@pytest.fixture
def tokenised(monkeypatch):
    """Every text that reaches the library."""
    texts, rows = [], Tokenizer._library_rows

    def noting(self, given, special_tokens):
        texts.extend(given)
        return rows(self, given, special_tokens)

    monkeypatch.setattr(Tokenizer, "_library_rows", noting)
    return texts


HUGE = "the cat sat. " * 400_000


@pytest.mark.filterwarnings("ignore::warpnet.TruncationWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.embed(HUGE, prompt="a "),
        lambda model: model.embed(["a" * len(HUGE), " " * len(HUGE) + HUGE]),
        lambda model: model.forward(HUGE),
        lambda model: model.classify([HUGE, ("a", HUGE), (HUGE, HUGE)]),
        lambda model: model.rerank(HUGE, ["cat"] * 300 + [PROSE]),
    ],
    ids=["embed", "few tokens", "forward", "classify", "rerank"],
)
def test_little_of_a_huge_text_is_tokenised(load, tokenised, call):
    call(load())
    assert sum(map(len, tokenised)) < len(HUGE) / 15


@pytest.mark.filterwarnings("ignore::warpnet.TruncationWarning")
def test_nor_within_a_chat_template(load, tokenised):
    model = load(**folders.RERANKERS["template"])
    assert model.rerank(HUGE, ["cat", HUGE]).tolist() == model.rerank(HUGE[:500], ["cat", HUGE[:500]]).tolist()
    assert sum(map(len, tokenised)) < len(HUGE) / 15


def test_a_huge_run_whose_first_tokens_depend_on_its_length_is_tokenised_in_part(tokenised):
    run = "a" * 20_000_000
    with pytest.warns(wn.WarpNetWarning, match="a very long run"):
        assert Tokenizer(library("unigram")).encode([run], 20).lengths == [20]
    assert sum(map(len, tokenised)) < len(run) / 15


def test_a_query_is_tokenised_once(load, tokenised):
    load().rerank("the cat", [f"a {letter}" for letter in "bcdefg"])
    assert tokenised.count("the cat") == 1


@pytest.mark.parametrize("chat", [False, True])
def test_a_huge_prompt_is_refused_from_its_start(load_scripted, tokenised, chat):
    with pytest.raises(wn.InputError, match="has at least 400 tokens, but the model's context is 200") as caught:
        load_scripted().generate([{"role": "user", "content": HUGE}] if chat else HUGE)
    assert caught.value.code == "context_length_exceeded"
    assert sum(map(len, tokenised)) < 20_000


@pytest.mark.parametrize("prompt", ["a " * 200, [5] * 200])
def test_an_overlong_prompt_has_openais_code(parrot, prompt):
    with pytest.raises(wn.InputError, match="context is 200") as caught:
        parrot.generate_batch(["a", prompt])
    assert (caught.value.code, caught.value.index) == ("context_length_exceeded", 1)

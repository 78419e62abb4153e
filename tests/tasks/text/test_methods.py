"""`tokenize`, `decode`, `chat_prompt` and `split`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.tasks import folders, scripted
from tests.tasks.folders import BERT_VOCAB, LONG, TOKENIZER

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

CLS, SEP, THE, CAT = map(BERT_VOCAB.index, ("[CLS]", "[SEP]", "the", "cat"))
QUESTION = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    recipes = {name: folders.EMBEDDERS[name] for name in ("plain", "plain roberta", "prompt", "template")}
    return {
        name: wn.load(folders.make_folder(tmp_path_factory.mktemp("model"), **it), "cpu")
        for name, it in recipes.items()
    }


def test_tokenize(models):
    model = models["prompt"]
    assert model.tokenize("The cat") == [CLS, THE, CAT, SEP]
    assert model.tokenize(np.array(["cat", ""]), special_tokens=False) == [[CAT], []]
    assert model.tokenize([]) == []
    assert len(model.tokenize(LONG * 100)) == 6002


def test_decode(models, parrot, load):
    model = models["plain"]
    assert model.decode(np.array([CLS, THE, CAT, SEP])) == "the cat"
    assert model.decode([CLS, THE], special_tokens=True) == "[CLS] the"
    assert model.decode([]) == ""
    assert parrot.decode(parrot.tokenize("a 🌞 é\n")) == "a 🌞 é\n"
    cleaning = load(files={TOKENIZER: {"clean_up_tokenization_spaces": True}, "added_tokens.json": {"'": 46}})
    assert cleaning.decode(cleaning.tokenize("cat ' s")) == "cat's"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.tokenize(["a", 1]), "input 1 is 1, not a text"),
        (lambda model: model.tokenize(["a", "\ud800"]), "input 1 holds the lone surrogate"),
        (lambda model: model.tokenize(b"a"), "a text or a list of texts"),
        (lambda model: model.tokenize("a", special_tokens="no"), "special_tokens must be True or False"),
        (lambda model: model.decode([-1]), "token id -1"),
        (lambda model: model.decode([48]), "token id 48"),
        (lambda model: model.decode([1.5]), "integer token ids"),
        (lambda model: model.decode([[1]]), "one sequence"),
        (lambda model: model.decode("a"), "one sequence"),
        (lambda model: model.split(["a"]), "one text"),
        (lambda model: model.split("a \ud800"), "lone surrogate"),
        (lambda model: model.split("a", max_tokens=2), "no room"),
        (lambda model: model.split("a", max_tokens=41), "from 1 to 40"),
        (lambda model: model.split("a", overlap=-1), "at least 0"),
        (lambda model: model.split("a", max_tokens=6, overlap=4), "less than the 4 tokens"),
    ],
)
def test_bad_input(models, call, message):
    with pytest.raises(wn.InputError, match=message):
        call(models["plain"])


def test_a_model_without_a_tokenizer_says_so(load, load_scripted):
    for model, message in ((load(base="vit"), "takes images"), (load_scripted(tokenizer=False), "only token ids")):
        for call in (model.tokenize, model.split):
            with pytest.raises(wn.WarpNetError, match=message):
                call("a")


def test_chat_prompt_is_what_generate_sends(parrot):
    text = parrot.chat_prompt(QUESTION, temperature=0)
    assert text == "<s>user: a\n?"
    assert parrot.tokenize(text, special_tokens=False) == parrot.generate(QUESTION).prompt_ids
    for messages in ([], "a", ["a"]):
        with pytest.raises(wn.InputError):
            parrot.chat_prompt(messages)


def test_chat_prompt_takes_tools_and_variables(load_scripted):
    model = load_scripted({TOKENIZER: {"chat_template": "{{ tools[0].function.name }}{{ end }}"}})
    assert model.chat_prompt(QUESTION, tools=[{"name": "tide"}], template_variables={"end": "!"}) == "tide!"
    with pytest.raises(wn.InputError, match="give them once"):
        model.chat_prompt(QUESTION, tools=[{"name": "tide"}], template_variables={"tools": [{}]})
    with pytest.raises(wn.InputTypeError, match="list of dicts"):
        model.chat_prompt(QUESTION, tools=[print])


PARTS = st.sampled_from(["the", "cats", " ", " ", "  ", ". ", "\n\n", "é", "a" * 30, "12", "<s>"])


@settings(max_examples=150)
@given(st.lists(PARTS, max_size=40).map("".join), st.integers(24, 38), st.integers(0, 4), st.data())
def test_pieces_fit_and_cover_the_text(models, text, limit, overlap, data):
    model = models[data.draw(st.sampled_from(sorted(models)))]
    pieces = model.split(text, max_tokens=limit, overlap=overlap)
    model.embed(pieces, max_length=limit)  # a TruncationWarning would be an error
    assert all(pieces)
    assert overlap or "".join(pieces) == text
    ends = {0}  # where the pieces so far may end, since repeated text can place them in several ways
    for piece in pieces:
        repeats = [
            size for size in range(len(piece)) if len(model.tokenize(piece[:size], special_tokens=False)) <= overlap
        ]
        ends = {end - size + len(piece) for end in ends for size in repeats if text.startswith(piece, end - size)}
    assert len(text) in ends


def test_pieces_end_between_sentences_or_else_words(models):
    split = models["plain"].split
    assert split("a b c d e f g. h i j k", max_tokens=11) == ["a b c d e f g. ", "h i j k"]
    assert split("a b cats d e", max_tokens=5) == ["a b ", "cats d ", "e"]
    assert split("a b c d e f", max_tokens=6, overlap=2) == ["a b c d ", "c d e f"]
    assert split("a b c d", max_tokens=6, prompt="the cat ") == ["a b ", "c d"]
    assert (split("cat"), split("")) == (["cat"], [])


def test_a_character_that_cannot_fit_is_an_error(tmp_path):
    with pytest.raises(wn.InputError, match="no room for the character '🌞'"):
        wn.load(scripted.make_folder(tmp_path), "cpu").split("a🌞", max_tokens=4)


def test_the_truncation_warning_names_split(models):
    with pytest.warns(wn.TruncationWarning, match=r"model\.split\(text\)"):
        models["plain"].embed(LONG)

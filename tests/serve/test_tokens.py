"""`/tokenize` and `/detokenize`."""

import pytest

from tests.serve.running import HELLO
from tests.tasks import scripted


def tokenize(server, model="parrot", **fields):
    return server.ask("/tokenize", {"model": model, **fields}).body


def test_a_text_has_special_tokens_unless_they_are_declined(server):
    tokens = ["<s>", "▁a", "▁b"]
    expected = {"tokens": scripted.ids(*tokens), "count": 3, "max_model_len": scripted.CONTEXT}
    assert tokenize(server, prompt="a b") == expected
    assert tokenize(server, prompt="a b", return_token_strs=True) == expected | {"token_strs": tokens}
    assert tokenize(server, prompt="a b", add_special_tokens=False)["tokens"] == scripted.ids("▁a", "▁b")
    assert tokenize(server, prompt="", add_special_tokens=False)["tokens"] == []


def test_an_encoders_text_is_not_cut(server, library):
    found = tokenize(server, "bert", prompt="cat " * 500)
    assert (found["count"], found["max_model_len"]) == (502, library["bert"].max_length)


@pytest.mark.parametrize("options", [{}, {"continue_final_message": True}], ids=len)
def test_messages_give_the_prompt_of_a_chat(server, library, options):
    expected = library["parrot"].generate(HELLO, max_new_tokens=1, **options).prompt_ids
    assert tokenize(server, messages=HELLO, **options)["tokens"] == expected


def test_detokenize(server):
    def detokenize(tokens, **fields):
        return server.ask("/detokenize", {"model": "parrot", "tokens": tokens, **fields}).body["prompt"]

    ids = scripted.ids("t", *scripted.SUN, "▁a", "</s>")
    assert (detokenize(ids), detokenize(ids, skip_special_tokens=True), detokenize([])) == ("t🌞 a</s>", "t🌞 a", "")

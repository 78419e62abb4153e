"""A GGUF file's tokenizer, chat template, end tokens and sampling defaults."""

import json

import gguf
import pytest

import warpnet as wn
from tests.foreign.gguf_files import altered
from warpnet.checkpoint import Checkpoint, Config
from warpnet.tasks.model import load_again
from warpnet.tasks.text.gguf_tokenizer import gguf_tokenizer

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTE_LEVEL = {
    "model": "gpt2",
    "pre": "llama-bpe",
    "tokens": [*"abĠ12'sÃ©", "ab", "Ġab", "12", "1212", "ba", "b'", "<s>", "</s>", "<|im_end|>", "<think>", "[PAD19]"],
    "token_type": [NORMAL] * 15 + [CONTROL] * 3 + [USER_DEFINED, UNUSED],
    "merges": ["b '", "a b", "Ġ ab", "1 2", "12 12"],
    "bos_token_id": 15,
    "eos_token_id": 16,
}
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256)), "ab", "bc", "▁a", *"▁abc"],
    "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * 7,
    "scores": [0.0] * 259 + [-2.0, -1.0, -3.0] + [-9.0] * 4,
    "bos_token_id": 1,
}


def keys(settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def build(settings, architecture="llama"):
    return gguf_tokenizer(Config(keys(settings) | {"general.architecture": architecture}, "model.gguf"))


def pieces(tokenizer, text):
    return " ".join(map(tokenizer.token, tokenizer.ids(text, special_tokens=True)))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1212 Ġab ' s 1 b a"),
        ("smollm", "1 2 1 2 Ġab ' s 1 b a"),
        ("qwen2", "1 2 1 2 Ġab ' s 1 b a"),
        ("dbrx", "12 1 2 Ġab ' s 1 b a"),
        ("smaug-bpe", "12 1 2 Ġab ' s 1 ba"),
        ("gpt-4o", "12 1 2 Ġ a b' s 1 b a"),
        ("llama-bpe", "<s> 12 1 2 Ġab ' s 1 ba"),
        ("tekken", "<s> 1 2 1 2 Ġab ' s 1 ba"),
    ],
)
def test_each_pre_tokenizer_has_its_own_words(pre, expected):
    assert pieces(build(BYTE_LEVEL | {"pre": pre}), "1212 ab's1ba") == expected


def test_qwen_composes_accents():
    assert pieces(build(BYTE_LEVEL | {"pre": "qwen2"}), "e\u0301") == "Ã ©"


def test_accents_are_composed_where_the_file_says_so():
    assert pieces(build(BYTE_LEVEL | {"normalizer.nfc": True}), "e\u0301") == "<s> Ã ©"
    assert pieces(build(SENTENCEPIECE | {"normalizer.nfc": True}), "e\u0301") == "<s> ▁ <0xC3> <0xA9>"


def test_an_end_token_that_the_file_calls_normal_is_special():
    assert pieces(build(BYTE_LEVEL | {"token_type": [NORMAL] * 20}), "a<|im_end|>") == "<s> a <|im_end|>"


def test_an_unknown_key_is_reported_but_not_another_roles_token():
    build(BYTE_LEVEL | {"fim_pre_token_id": 3})
    with pytest.warns(wn.WarpNetWarning, match="sets 'reversed'"):
        build(BYTE_LEVEL | {"reversed": True})


def test_gemma_4_merges_as_stated_over_marked_spaces():
    tokenizer = build(SENTENCEPIECE | {"model": "gemma4", "merges": ["a b", "▁ a", "b c"]})
    assert pieces(tokenizer, "abc aé") == "<s> ab c ▁a <0xC3> <0xA9>"
    assert tokenizer.decode(tokenizer.ids(" abc é", special_tokens=True)) == " abc é"


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokenizer = build(SENTENCEPIECE)
    assert pieces(tokenizer, "abc é<|end|> a") == "<s> ▁a bc ▁ <0xC3> <0xA9> <|end|> ▁ ▁a"
    assert tokenizer.decode(tokenizer.ids("abc é", special_tokens=True)) == "abc é"
    assert pieces(build(SENTENCEPIECE, "phi3"), "<|end|>\n a") == "<s> <|end|> ▁a"
    assert pieces(build(SENTENCEPIECE | {"add_space_prefix": False, "add_bos_token": False}), "ab a") == "ab ▁a"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "falcon"}, "'tokenizer.ggml.pre' is 'falcon'"),
        ({"pre": None}, "does not say how to split"),
        ({"model": "rwkv"}, "'tokenizer.ggml.model' is 'rwkv'"),
        ({"normalizer.lowercase": True}, "only WordPiece tokenizers take it"),
        ({"add_space_prefix": True}, "only SentencePiece tokenizers take it"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme' is 'first'"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces' is True"),
        ({"merges": None}, "'tokenizer.ggml.merges' is not set"),
        ({"merges": ["a z"]}, "damaged tokenizer"),
        ({"merges": ["a a"]}, "damaged tokenizer"),
        ({"merges": ["ab"]}, "damaged tokenizer"),
        ({"tokens": ["a"] * 20}, "texts that all differ"),
        ({"token_type": [NORMAL]}, "one for each token"),
        ({"bos_token_id": None}, "adds it to each text"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(changes, message):
    with pytest.raises(wn.WarpNetError, match=message):
        build(BYTE_LEVEL | changes)


def test_a_model_chats_by_its_own_template_and_stops_at_each_end_token(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<think>"
    model = wn.load(altered("llama-3", tmp_path, keys(BYTE_LEVEL) | {"tokenizer.chat_template": template}), "cpu")
    messages = [{"role": "user", "content": "ab ab"}]
    for token, reason in (16, "stop"), (17, "stop"), (15, "length"):
        reply = model.generate(messages, max_new_tokens=2, logit_bias={token: 100})
        assert (reply.prompt_ids, reply.finish_reason) == ([15, 9, 10, 17, 18], reason)
    assert model.decode([15, 18, 9, 19]) == "<think>ab"
    assert model.generate("ab", choices=["ab ab"]).text == "ab ab"


def test_a_model_that_is_loaded_again_reads_its_vocabulary_again(tmp_path):
    model = wn.load(altered("llama-3", tmp_path, keys(BYTE_LEVEL)), "cpu")
    assert load_again(model, "cpu").decode([9, 10]) == model.decode([9, 10]) == "ab ab"


def test_sampling_defaults_apply(tmp_path):
    model = wn.load(altered("llama-3", tmp_path, {"general.sampling.temp": 9.0, "general.sampling.top_k": 5}), "cpu")
    found = model.generate([3], max_new_tokens=9, seed=1)
    assert found == model.generate([3], max_new_tokens=9, seed=1, temperature=9, top_k=5)
    assert found != model.generate([3], max_new_tokens=9, temperature=0)


@pytest.mark.hub
def test_smollm2s_ids_are_the_originals():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = Checkpoint.open(name).folder
    stored, special = json.loads((folder / "tokenizer.json").read_text()), gguf.SpecialVocab(folder, load_merges=True)
    tokens, added = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get), len(stored["added_tokens"])
    types = [CONTROL] * added + [NORMAL] * (len(tokens) - added)
    found = build({"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": types, "merges": special.merges})
    text = "<|im_start|>user\nIt's 12,345.6 °C  in\tZürich, 東京 🦙!\r\n\n   x²=٣<|im_end|> "
    assert found.ids(text, special_tokens=True) == wn.load(name, "cpu").tokenize(text)

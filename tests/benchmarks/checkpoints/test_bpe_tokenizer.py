import json

import warpnet as wn
from benchmarks.checkpoints import bpe_tokenizer, decoders
from benchmarks.harness.shapes import TINY_LLAMA, Decoder


def test_the_vocabulary_has_the_models_size_and_spells_any_text(tmp_path):
    shape = Decoder("wide", {**TINY_LLAMA.config, "vocab_size": 20_000})
    folder = decoders.with_tokenizer(tmp_path, shape, bpe_tokenizer.files, tmp_path / "bpe")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    assert sorted(vocabulary.values()) == list(range(19_999))
    model = wn.load(folder, "cpu")
    spelled = dict(zip(vocabulary.values(), vocabulary, strict=True))
    text = 'the value of {"é": 120}\n'
    pieces = [spelled[token] for token in model.generate(text, max_new_tokens=1).prompt_ids]
    assert "".join(pieces) == 'theĠvalueĠofĠ{"Ã©":Ġ120}Ċ'
    assert len(pieces) < len(text) * 2 / 3

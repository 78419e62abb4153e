import math

import numpy as np
import pytest

import warpnet as wn
from benchmarks.checkpoints import decoders, weights, word_tokenizer
from benchmarks.harness import shapes
from benchmarks.harness.shapes import TINY_LLAMA, Decoder


def test_each_shape_has_the_published_number_of_parameters():
    counts = [sum(map(math.prod, decoders.tensor_shapes(shape.config).values())) for shape in shapes.DECODERS]
    assert counts == [124_439_808, 134_515_008, 1_235_814_400, 8_030_261_248]


def test_a_tensor_longer_than_the_pool_is_written_whole_and_has_no_equal_rows(tmp_path):
    shape = Decoder("long", {**TINY_LLAMA.config, "vocab_size": 70_000, "tie_word_embeddings": True})
    tensors = {}
    for path in decoders.checkpoint(tmp_path, shape).glob("*.safetensors"):
        tensors |= wn.load_safetensors(path)
    table = tensors["model.embed_tokens.weight"].numpy().astype(np.float32)
    assert np.array_equal(table, weights.tensor("model.embed_tokens.weight", (70_000, 64), 0.125).astype(np.float32))
    assert table.std() == pytest.approx(0.125, rel=0.01)
    assert len({row.tobytes() for row in table}) == 70_000


def test_a_checkpoint_is_reused_only_if_it_is_whole_and_has_the_same_settings(tmp_path):
    folder = decoders.checkpoint(tmp_path, TINY_LLAMA)
    shard = folder / "model-0.safetensors"
    shard.write_bytes(b"marked")
    assert decoders.checkpoint(tmp_path, TINY_LLAMA) == folder
    assert shard.read_bytes() == b"marked"
    assert decoders.checkpoint(tmp_path, Decoder(TINY_LLAMA.name, {**TINY_LLAMA.config, "vocab_size": 99})) != folder
    (folder / "config.json").unlink()
    assert wn.load(decoders.checkpoint(tmp_path, TINY_LLAMA), "cpu").can_generate


def test_the_word_tokenizer_gives_back_every_token(tmp_path):
    model = wn.load(decoders.with_tokenizer(tmp_path, TINY_LLAMA, word_tokenizer.files, tmp_path / "words"), "cpu")
    prompt = [0, 1, 4, 5, 999]
    reply = model.generate(word_tokenizer.text(prompt), max_new_tokens=20)
    assert reply.prompt_ids == prompt
    assert word_tokenizer.token_ids(reply.text) == reply.token_ids

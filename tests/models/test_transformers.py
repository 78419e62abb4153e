"""Real checkpoints against transformers itself. These run only where torch and transformers are installed."""

import numpy as np
import pytest

from tests.models import tiny
from tests.models.cached import cached_logits, uncached_logits
from warpnet.backends import get_backend
from warpnet.checkpoint import Checkpoint
from warpnet.models import ImageNetwork
from warpnet.tasks.loading import load_network

pytestmark = pytest.mark.hub

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-cased-distilled-squad",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "answerdotai/ModernBERT-base",
    "google/vit-base-patch16-224",
]
DECODERS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-4.0-350m",
]
TEXT = " ".join(
    f"On day {day} the ferry left the harbour {day % 7} minutes late, and nobody minded." for day in range(9)
)


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted.numpy()) / np.linalg.norm(wanted.numpy())


@pytest.mark.parametrize("name", MODELS)
def test_real_checkpoint_matches_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    checkpoint = Checkpoint.open(name)
    network = load_network(checkpoint, get_backend("cpu"), "float32").network
    if isinstance(network, ImageNetwork):
        pixels = np.random.default_rng(0).integers(256, size=(1, *network.image_size, 3), dtype=np.uint8)
        inputs = {"pixels": pixels, "scale": np.full(3, 2 / 255, np.float32), "offset": np.full(3, -1, np.float32)}
        call = {"pixel_values": torch.from_numpy(pixels).permute(0, 3, 1, 2) * (2 / 255) - 1}
    else:
        call = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)(TEXT, return_tensors="pt")
        ids = call["input_ids"][0].numpy()
        assert len(ids) > 130  # past ModernBERT's window and MPNet's last bucket
        inputs = {"ids": ids, "lengths": [len(ids)]}
    hidden, logits = tiny.run(network, inputs)

    model_class = checkpoint.config.texts("architectures")[0] if network.head else "AutoModel"
    model = getattr(transformers, model_class).from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.no_grad():
        errors = [relative_error(hidden, model.base_model(**call).last_hidden_state[0])]
        if network.head:
            errors.append(relative_error(logits, model(**call).logits))
    print(name, *(f"{error:.1e}" for error in errors))
    assert max(errors) < 1e-4


@pytest.mark.parametrize("name", DECODERS)
def test_real_decoder_matches_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    checkpoint = Checkpoint.open(name)
    network = load_network(checkpoint, get_backend("cpu"), "float32").network
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)(TEXT)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.no_grad():
        wanted = model(torch.tensor([ids])).logits[0]
    (steps,) = cached_logits(network, [ids], lambda _, done: 60 if done < 120 else 1)
    errors = [
        relative_error(uncached_logits(network, [ids])[0], wanted),
        relative_error(np.array(list(steps.values())), wanted[list(steps)]),
    ]
    print(name, *(f"{error:.1e}" for error in errors))
    assert max(errors) < 1e-4

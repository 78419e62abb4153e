"""`wn.load`, a model's methods and properties, and the errors."""

import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import warpnet as wn
from tests.compatibility.checkpoints import values
from tests.compatibility.results import caught, kinds, refusal

TEXTS = ["the cat sat.", "cats", ""]
LONG = "the cat sat " * 8
IDS = [2, 5, 6, 7, 3]
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": [{"type": "text", "text": "who sat?"}]}]
PIXELS = (values(0, 16, 16, 3) * 127 + 128).astype(np.uint8)


def properties(model):
    names = ["device", "dtype", "quantize", "dimension", "labels", "prompts", "max_length", "context_length"]
    names += ["takes_images", "can_generate", "can_chat"]
    return {"name": Path(model.name).name, **{name: getattr(model, name) for name in names}}


def reply_fields(reply):
    assert isinstance(reply, wn.Generation)
    assert 0 < reply.first_token_seconds <= reply.seconds
    return {name: getattr(reply, name) for name in ("text", "token_ids", "prompt_ids", "finish_reason")}


def encoders():
    embedder = wn.load(name_or_folder="embedder", device="cpu", dtype="float32", quantize=None, revision=None)
    yield "is a Model", isinstance(embedder, wn.Model)
    yield "name is absolute", Path(embedder.name).is_absolute()
    yield "embedder", properties(embedder)
    yield "embed one", embedder.embed(TEXTS[0])
    yield "embed many", embedder.embed(inputs=TEXTS, progress=False)
    yield "embed none", embedder.embed([])
    yield "embed an iterable", embedder.embed(iter(TEXTS))
    yield "embed an array of texts", embedder.embed(np.array(TEXTS))
    yield "embed ids", [embedder.embed(IDS), embedder.embed([IDS, [2, 9, 3]]), embedder.embed(np.array([IDS]))]
    yield "normalize", embedder.embed(TEXTS, normalize=False)
    yield "dimensions", [embedder.embed(TEXTS, dimensions=4), embedder.embed(TEXTS, dimensions=4, normalize=True)]
    yield "prompt", embedder.embed(TEXTS, prompt="p: ")
    yield "prompt_name", embedder.embed(TEXTS, prompt_name="query")
    yield "max_length", embedder.embed(LONG, max_length=32)
    yield "forward", embedder.forward(token_ids=IDS)
    yield "pickled", pickle.loads(pickle.dumps(embedder)).embed(TEXTS[0])
    yield "dtypes", [wn.load(Path("embedder"), "cpu", dtype).dtype for dtype in (None, "float16", "bfloat16")]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield "cut texts", embedder.embed([LONG, "cats", LONG])
    yield "their warning", [(kinds(warning.message), warning.message.count) for warning in warned]

    reranker = wn.load("reranker", "cpu")
    yield "reranker", properties(reranker)
    yield "rerank", reranker.rerank("cat", TEXTS)
    yield "rerank raw", reranker.rerank(query="cat", documents=TEXTS, raw=True, progress=False, max_length=20)

    classifier = wn.load("classifier", "cpu")
    yield "classifier", properties(classifier)
    yield "classify one", list(classifier.classify(TEXTS[0]).items())
    best = classifier.classify(inputs=TEXTS, top_k=2, progress=False, max_length=20)
    yield "classify many", [list(scores.items()) for scores in best]
    yield "classify a pair", classifier.classify(("a", "b"))
    yield "classify pairs", classifier.classify([("a", "b"), ["c", "d"], {"text": "e", "text_pair": "f"}])
    yield "logits", [classifier.logits(TEXTS[0]), classifier.logits(inputs=TEXTS, progress=False, max_length=20)]
    yield "rerank with several labels", classifier.rerank("cat", TEXTS)


def images():
    model = wn.load("vit", "cpu")
    yield "properties", properties(model)
    Image.fromarray(PIXELS).save("picture.png")
    with open("picture.png", "rb") as file:
        forms = ["picture.png", Path("picture.png"), Path("picture.png").read_bytes(), file, Image.fromarray(PIXELS)]
        yield "files", model.classify(forms)
    yield "arrays", model.logits([PIXELS, PIXELS.transpose(2, 0, 1), PIXELS[..., 0], PIXELS / 255])
    yield "batch", model.embed(np.stack([PIXELS, PIXELS[::-1]]))
    yield "forward", [model.forward(values(1, 3, 16, 16)), model.forward(values(1, 2, 3, 16, 16))]


def generation():
    model = wn.load("llama", "cpu")
    yield "properties", properties(model)
    yield "forward", model.forward(IDS)
    yield "embed", model.embed("the cat")
    greedy = model.generate(prompt="the cat", max_new_tokens=12)
    yield "text", reply_fields(greedy)
    yield "ids", reply_fields(model.generate(IDS, max_new_tokens=4))
    yield "chat", reply_fields(model.generate(CHAT, max_new_tokens=4, template_variables={"greeting": "hello\n"}))
    options = {
        "temperature": {"temperature": 0.7, "seed": 1},
        "top_k": {"top_k": 3, "seed": 2},
        "top_p": {"top_p": 0.6, "seed": 3},
        "min_p": {"min_p": 0.3, "seed": 4},
        "repetition_penalty": {"repetition_penalty": 3.0},
        "stop": {"stop": greedy.text[3:5]},
        "several stops": {"stop": ["never", greedy.text[6:8]]},
        "ignore_eos": {"ignore_eos": True, "temperature": 50, "seed": 5},
        "None is the default": dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "stop", "seed"]),
    }
    for name, chosen in options.items():
        yield name, reply_fields(model.generate("the cat", max_new_tokens=12, **chosen))
    yield "batch", [reply_fields(reply) for reply in model.generate_batch(prompts=["a", IDS, CHAT], max_new_tokens=3)]
    yield "reused_tokens", [model.generate(IDS * 20, max_new_tokens=1).reused_tokens for _ in range(2)]

    stream = model.stream(prompt="the cat", max_new_tokens=12)
    yield "stream", ["".join(stream), stream.generation == greedy]
    with model.stream("the cat", max_new_tokens=12) as stream:
        yield "stream in a block", greedy.text.startswith(next(stream))
    model.stream("the cat").close()
    yield "after a closed stream", model.generate("the cat", max_new_tokens=12) == greedy

    gpt2 = wn.load("gpt2", "cpu")
    yield "gpt2", properties(gpt2)
    yield "to the end of the context", reply_fields(gpt2.generate("the cat", ignore_eos=True))


def quantization():
    yield "int8 logits", wn.load("llama", "cpu", None, "int8").forward(IDS)
    for form in ("int8", "int4"):
        model = wn.load("llama", device="cpu", quantize=form)
        yield form, properties(model)
        yield f"save {form}", model.save(folder="saved")  # the second replaces the first
        saved = wn.load("saved", "cpu")
        yield f"saved {form}", [saved.quantize, np.array_equal(saved.forward(IDS).numpy(), model.forward(IDS).numpy())]
    yield "another format than the save's", refusal(wn.load, "saved", "cpu", quantize="int8")
    yield "unknown format", refusal(wn.load, "llama", "cpu", quantize="int3")
    yield "save unquantised", refusal(wn.load("llama", "cpu").save, "plain")


def errors():
    embedder, decoder = wn.load("embedder", "cpu"), wn.load("llama", "cpu")
    error = caught(embedder.embed, ["a", None])
    yield "one bad input", [kinds(error), error.index, str(error) == f"input 1 {error.reason}"]
    yield "one bad prompt", caught(decoder.generate_batch, ["a", IDS * 40]).index
    yield "bad option", refusal(decoder.generate, "a", top_p=2)
    yield "unknown prompt", refusal(embedder.embed, "a", prompt_name="none")
    yield "no head", refusal(embedder.classify, "a")
    yield "not a decoder", refusal(embedder.generate, "a")
    yield "missing folder", refusal(wn.load, "./missing", "cpu")
    yield "revision of a folder", refusal(wn.load, "embedder", "cpu", None, None, "main")
    shutil.copytree("embedder", "damaged")
    Path("damaged/model.safetensors").write_bytes(b"cut")
    yield "damaged file", refusal(wn.load, "damaged", "cpu")
    weights = {name: weight * np.nan for name, weight in wn.load_safetensors("embedder/model.safetensors").items()}
    wn.save_safetensors(weights, "damaged/model.safetensors")
    yield "not finite", refusal(wn.load("damaged", "cpu").embed, "a")
    yield "device errors", [kinds(wn.DeviceError("failed")), kinds(wn.OutOfMemoryError("full"))]
    yield "warning", issubclass(wn.WarpNetWarning, Warning)
    yield "still usable", embedder.embed("a")

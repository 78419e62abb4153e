"""`/v1/audio/transcriptions` and `/v1/audio/translations`, through OpenAI's client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import warpnet as wn
from tests.serve.running import Server, answer_of, until
from tests.speech import files, tiny

pytest.importorskip("av")

PATH = "/v1/audio/transcriptions"
CLIP = files.wav(tiny.sound(1.5))
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


def form(data, *fields):
    parts = [b'name="file"; filename="a.wav"\r\n\r\n' + data, *(b'name="%s"\r\n\r\n%s' % field for field in fields)]
    return b"".join(b"--b\r\nContent-Disposition: form-data; %s\r\n" % part for part in parts) + b"--b--\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wn.load(tiny.write("whisper", tmp_path_factory.mktemp("speech")), "cpu")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, paths):
    limits = "--max-body=20000", "--max-upload=20000000", "--body-timeout=1", "--release-after=1"
    with Server(tmp_path_factory.mktemp("audio"), {"ear": model.name, "bert": paths["bert"]}, *limits) as running:
        yield running


def test_each_format_has_the_librarys_result(server, model):
    def ask(**options):
        return server.client.audio.transcriptions.create(model="ear", file=("a.wav", CLIP), **options)

    plain, timed = model.transcribe(CLIP), model.transcribe(CLIP, timestamps=True)
    assert (ask().text, ask(temperature=0, stream=False).usage.seconds) == (plain.text, 2)
    assert ask(response_format="text") == f"{plain.text}\n"
    assert (ask(response_format="srt"), ask(response_format="vtt")) == (timed.to_srt(), timed.to_vtt())
    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.text, verbose.language, verbose.duration) == (timed.text, "spanish", 1.5)
    assert [(each.start, each.end, each.text) for each in verbose.segments] == timed.segments
    options = {"language": "ja", "prompt": "Ana", "temperature": 0.9}
    assert ask(**options).text == model.transcribe(CLIP, **options).text != plain.text
    english = server.client.audio.translations.create(model="ear", file=CLIP).text
    assert english == model.transcribe(CLIP, translate=True).text != plain.text
    assert server.ask("/v1/models/ear").body["tasks"] == ["transcribe"]


def test_callers_share_the_model_and_it_works_again_after_giving_its_memory_back(server, model):
    clips = [files.wav(tiny.sound(1 + seed, seed)) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda clip: server.ask(PATH, form(clip), FORM).body["text"], clips))
    assert texts == [each.text for each in model.transcribe(clips)]
    server.wait_for("cache_bytes", 0)
    assert server.ask(f"/models/ear{PATH}", form(clips[0]), FORM).body["text"] == texts[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"file": b""}, "the file is empty"),
        ({"file": CLIP[:9000]}, "the file is damaged"),
        ({"file": b"not audio" * 99}, "not an audio file"),
        ({"language": "xx"}, "does not know the language"),
        ({"temperature": 2}, "temperature must be a number from 0 to 1"),
        ({"response_format": "diarized_json"}, "response_format must be one of"),
        ({"timestamp_granularities": ["word"]}, "words have no timestamps"),
        ({"stream": True}, "is not supported"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"model": "bert"}, "bert cannot transcribe"),
    ],
)
def test_a_refusal_names_its_cause(server, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.client.audio.transcriptions.create(**{"model": "ear", "file": CLIP} | options)


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        ({"file": "a.wav"}, None, 400, "must be multipart/form-data"),
        (b"rubbish", FORM, 400, "the form is not valid"),
        (form(b"a.wav").replace(b'; filename="a.wav"', b""), FORM, 400, "file must be an uploaded file"),
        (form(CLIP).replace(b'name="file"', b'name="model"'), FORM, 400, "model must be a string"),
        (form(CLIP, (b"language", b"en"), (b"language", b"es")), FORM, 400, "twice"),
        (b"--b", FORM | {"Content-Length": "20000001"}, 413, "limit of 20,000,000 bytes"),
        (b"--b", FORM | {"Content-Length": "99"}, 408, "the upload took over 1 s"),
    ],
    ids=range(7),
)
def test_a_bad_form_is_refused(server, body, headers, status, words):
    answer = answer_of(server.send(PATH, body, headers))
    assert answer.status == status and words in answer.message


def test_the_work_ends_when_its_client_leaves(server):
    before = server.metric("generated_tokens_total")
    connection = server.send(PATH, form(files.wav(tiny.sound(600))), FORM)
    until(lambda: server.metric("generated_tokens_total") > before)
    connection.close()
    server.wait_for("queue_places", 0)
    server.wait_for("cache_bytes", 0)
    assert server.metric("generated_tokens_total") - before < 1500  # all of it would be about 6,000

"""`warpnet serve` refuses bad options with one message, and costs the other commands nothing."""

import re
import subprocess
import sys

import pytest

import warpnet as wn
from tests.serve.running import HELLO, ROOT, Server
from warpnet.cli import main
from warpnet.engine import Engine
from warpnet.serve.command import _sources
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.settings import Settings


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-m", "a", "-m", "a=b"], "two models are called 'a'"),
        (["-m", "a", "-m", "b", "--adapter", "c"], "--adapter is for one model"),
        (["-m", "=b"], "NAME=MODEL"),
        (["-m", "a", "--api-key", ""], "not empty"),
        (["-m", "a", "--allow-origin", "app.test"], "an origin such as"),
        (["-m", "a", "--allow-origin", "https://app.test/page"], "an origin such as"),
        (["-m", "a", "--port", "70000"], "0 to 65535"),
    ],
)
def test_bad_options(capsys, options, words):
    assert main(["serve", *options]) == 1
    assert words in capsys.readouterr().err


def test_a_taken_port_is_found_before_a_model_loads(capsys, server):
    assert main(["serve", "-m", "./absent", "--port", str(server.port)]) == 1
    assert f"cannot listen on 127.0.0.1 port {server.port}" in capsys.readouterr().err


def test_an_adapter_is_served_and_survives_a_move(tmp_path):
    model, adapter = ROOT / "tests/data/tiny/bert-awkward", ROOT / "tests/data/adapters/bert"
    wanted = wn.load(model, "cpu", adapter=adapter).embed([5, 9, 2])
    with Server(tmp_path, {"tuned": model}, f"--adapter={adapter}", rig="twin") as server:
        for device in ("cpu", "cuda:0"):
            assert server.ask("/dashboard/move", {"model": "tuned", "device": device}).status == 200
            found = server.client.embeddings.create(model="tuned", input=[[5, 9, 2]]).data[0].embedding
            assert found == pytest.approx(wanted, abs=1e-5)


def test_quantize_applies_where_it_can_and_says_so(tmp_path, paths):
    with Server(tmp_path, {name: paths[name] for name in ("bert", "parrot", "vit")}, "--quantize=int4") as server:
        assert [model.quantize for model in server.client.models.list()] == [None, "int4", None]
        assert re.findall(r"--quantize int4 does not apply to (\w+)", server.errors) == ["bert", "vit"]
        assert "parrot is on cpu, quantised to int4" in server.errors
        assert server.client.chat.completions.create(model="parrot", messages=HELLO).choices[0].message.content == "a b"


def test_speculation_applies_where_it_can_and_survives_a_move(tmp_path, paths):
    models = {name: paths[name] for name in ("bert", "llama", "parrot")}
    options = f"--speculate={paths['parrot']}", "--draft-tokens=3", "--quantize=int8"
    with Server(tmp_path, models, *options, rig="twin") as server:
        assert re.findall(r"--speculate \S+ does not apply to (\w+)", server.errors) == ["bert", "llama"]
        assert re.findall(r"(\w+) is on cpu, quantised to int8(, speculating)?", server.errors) == [
            ("bert", ""),
            ("llama", ""),
            ("parrot", ", speculating"),
        ]
        accepted = 0
        for device in ("cpu", "cuda:0"):
            assert server.ask("/dashboard/move", {"model": "parrot", "device": device}).status == 200
            reply = server.client.completions.create(model="parrot", prompt="l", max_tokens=20)
            assert reply.choices[0].text == "ml" * 10
            assert server.metric("drafted_tokens_total") >= server.metric("accepted_tokens_total") >= accepted + 10
            accepted = server.metric("accepted_tokens_total")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--speculate=ngram", "--speculate applies to none"),
        ("--draft-tokens=2", "needs speculate"),
        ("--max-memory=1kB", "max_memory"),
        ("--max-memory=plenty", "such as '6GB'"),
    ],
)
def test_load_options_that_cannot_apply(paths, option, words):
    command = [sys.executable, "-m", "warpnet", "serve", "-m", paths["bert"], "--port=0", "--device=cpu", option]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, words in done.stderr.splitlines()[-1]) == (1, True)


def test_an_idle_decoder_frees_its_cache(tmp_path, paths):
    with Server(tmp_path, {"parrot": paths["parrot"]}, "--release-after=1") as server:
        for _ in range(2):
            assert server.client.completions.create(model="parrot", prompt="s").choices[0].text == "t🌞u"
            assert server.metric("cache_bytes") > 0
            server.wait_for("cache_bytes", 0)


@pytest.mark.parametrize("warm_up", [True, False])
def test_a_decoder_is_warmed_up_before_it_serves(paths, monkeypatch, warm_up):
    warmed = []
    monkeypatch.setattr(Engine, "warm_up", lambda engine: warmed.append(engine))
    Instance(wn.load(paths["parrot"], "cpu"), Settings(warm_up=warm_up)).close()
    assert len(warmed) == warm_up


def test_names(tmp_path):
    (odd := tmp_path / "lr=3").mkdir()
    expected = {"owner/model": "owner/model", "short": "./a=b", str(odd): str(odd)}
    assert _sources(["owner/model", "short=./a=b", str(odd)]) == expected


def test_the_extra_is_imported_only_to_serve_and_named_if_absent():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'uvicorn', 'orjson', 'asyncio']));"
        "from warpnet.cli import main; sys.exit(main(['serve', '-m', 'a']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "pip install '.[serve]'" in done.stderr) == (1, 1, True)

"""`warpnet serve` refuses bad options with one message, and costs the other commands nothing."""

import re
import subprocess
import sys

import pytest

from tests.serve.running import HELLO, ROOT, Server
from warpnet.cli import main
from warpnet.serve.command import _sources


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-m", "a", "-m", "a=b"], "two models are called 'a'"),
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


def test_quantize_applies_where_it_can_and_says_so(tmp_path, paths):
    with Server(tmp_path, {name: paths[name] for name in ("bert", "parrot", "vit")}, "--quantize=int8") as server:
        assert [model.quantize for model in server.client.models.list()] == [None, "int8", None]
        assert re.findall(r"--quantize int8 does not apply to (\w+)", server.errors) == ["bert", "vit"]
        assert "parrot is on cpu, quantised to int8" in server.errors
        assert server.client.chat.completions.create(model="parrot", messages=HELLO).choices[0].message.content == "a b"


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

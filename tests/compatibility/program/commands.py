"""Every command and flag of `warpnet`, but for `serve`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import warpnet as wn
from tests.compatibility.program.models import PIXELS

COMMAND = [sys.executable, "-m", "warpnet"]


def environment(**variables):
    """Makes a child process import the WarpNet that this one did, from any folder."""
    paths = [str(Path(wn.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    inherited = {name: value for name, value in os.environ.items() if name != "WARPNET_API_KEY"}
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def warpnet(words, *texts, piped=b"", status=0):
    """Standard output and standard error. `words` are split at spaces, and `texts` are not."""
    ended = subprocess.run([*COMMAND, *words.split(), *texts], input=piped, capture_output=True, env=environment())
    assert ended.returncode == status, ended.stderr
    return ended.stdout.decode(), ended.stderr.decode()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def rows(words, *texts, piped=b""):
    output, _ = warpnet(f"{words} --device cpu", *texts, piped=piped)
    return json_lines(output)


def file_commands():
    embed = "embed -m embedder --dimensions 3"
    yield "texts", rows(f"{embed} --dtype float32 --normalize --no-progress --prompt p:", "the cat", "--", "-a")
    yield "a pipe", rows(f"{embed} --no-normalize --prompt-name query", piped=" a cat \r\n\r\nsat".encode("utf-16"))
    yield "jsonl", rows(f"{embed} -i - --format jsonl", piped=b'{"Text": " a"}\n"b"\n{"text": null}\n')

    Path("titled.csv").write_bytes('Reviews\r\nkey;Body\r\n7;"a café;\r\nsat"\r\n\r\n8;\r\n'.encode("cp1252"))
    files = "--input titled.csv --column body --id-column key --output vectors.npy --rows rows.jsonl"
    yield "to files", rows(f"embed --model embedder {files} --progress --max-length 5")
    yield "their contents", [np.load("vectors.npy"), json_lines(Path("rows.jsonl").read_text("utf-8"))]

    Path("bare.dat").write_bytes('left out\n1:"кот\n2:sat"\n'.encode("cp1251"))
    layout = "--format csv --encoding cp1251 --delimiter : --skip 1 --no-header --no-quotes -c 2"
    yield "a described table", rows(f"{embed} -i bare.dat {layout}")
    yield "a quantised decoder", rows("embed -m llama --quantize int8 --dimensions 3", "the cat")

    Path("documents.txt").write_text("the cat sat.\ncats\n\na b c\n")
    yield "rerank", rows("rerank cat -m reranker -i documents.txt --top-k 2")
    rows("rerank -m reranker --raw --keep-order -o scores.jsonl", "cat", "cats", "the cat sat.")
    yield "rerank in order", json_lines(Path("scores.jsonl").read_text())

    Path("pairs.tsv").write_text("sentence\tother\na cat\tsat\n")
    yield "classify pairs", rows("classify -m classifier -i pairs.tsv --pair-column other --top-k 2")
    Image.fromarray(PIXELS).save("picture.png")
    yield "classify an image", rows("classify -m vit picture.png")

    output, errors = warpnet("embed a -m embedder --device cpu --revision main", status=1)
    yield "a refusal", [output, errors.count("\n")]
    output, errors = warpnet("embed a --no-such-option", status=2)
    yield "a wrong option", [output, errors.count("\n")]


def other_commands():
    model = "-m llama --device cpu"
    output, errors = warpnet(f"generate {model} --dtype float32 -n 8", "the cat")
    yield "generate", [output, "tokens/s" in errors]
    sampling = "--temperature 0.8 --top-k 9 --top-p 0.9 --min-p 0.05 --repetition-penalty 1.2 --seed 1"
    yield "sample", warpnet(f"generate {model} --chat --max-new-tokens 8 --quiet {sampling}", "who sat?")
    stops = f"--stop never --stop {output[4]}"
    piped = "the cat".encode("utf-16-be")
    yield "piped", warpnet(f"generate - {model} --quantize int8 --encoding utf-16-be -n 8 -t 0 -q {stops}", piped=piped)
    conversation = b"who sat?\nwhy?\n/clear\nwho sat?\n/exit\nnever read\n"
    yield "chat", warpnet(f"chat {model} -n 5 -q --system", "be brief", piped=conversation)
    yield "chat's revision", warpnet("chat --model llama --revision main", status=1)[0]

    outputs = "-o profile.html -o profile.json --output profile.svg"
    table, _ = warpnet(f"profile {model} --dtype float32 --quantize int8 --batch 2 --length 5 {outputs}")
    passes = json.loads(Path("profile.json").read_text("utf-8"))["passes"]
    yield "profile", ["Roofline" in table, [(found["kind"], found["tokens"]) for found in passes]]
    yield "its page", ["<html" in Path("profile.html").read_text("utf-8"), Path("profile.svg").read_text("utf-8")[:4]]
    yield "profile's other flags", warpnet("profile --model embedder -b 1 -l 4 --revision main", status=1)[0]
    yield "profile of a text", warpnet("profile -m embedder --revision main", "the cat", status=1)[0]

    yield "info", wn.__version__ in warpnet("info")[0]
    yield "version", warpnet("--version")[0] == f"warpnet {wn.__version__}\n"
    yield "help", "--input" in warpnet("embed --help")[0]

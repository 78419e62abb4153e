"""`embed`, `rerank` and `classify` give the library's answers, stream, and end cleanly."""

import gzip
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from warpnet.cli import commands, main

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests/data/tiny"
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *"abcdefghijklmnopqrstuvwxyz",
    *map("[unused{}]".format, range(17)),
]
TEXTS = ["a b c", "d", "e f g h i j", "k l", "d", "m n o", "p q r s"]


def make_bert(folder, labels=3, width=64, layers=2):
    """The tiny BERT with a vocabulary of letters, and with its head, width or depth cut down."""
    config = json.loads((TINY / "bert/config.json").read_text())
    config["id2label"] = dict(list(config["id2label"].items())[:labels])
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers}
    weights = {
        name: value[tuple(slice({64: width, 3: labels}.get(size, size)) for size in value.shape)].copy()
        for name, value in load_file(TINY / "bert/model.safetensors").items()
        if f"layer.{layers}." not in name
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return str(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("reranker"), labels=1)


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("smallest"), labels=1, width=16, layers=1)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in a scratch folder, three inputs at a time, and gives its rows and its standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "CPU_CHUNK", 3)
    monkeypatch.setattr(commands, "GPU_CHUNK", 3)
    Path("in.txt").write_text("\n\n".join(TEXTS))

    def run(command, *arguments, status=0, device="cpu"):
        try:
            assert main([command, "--device", device, "--dtype", "float32", *arguments]) == status
        except SystemExit as ending:
            assert ending.code == status
        output, errors = capsys.readouterr()
        return [json.loads(line) for line in output.splitlines()], errors

    return run


def start(*arguments, launcher=("-m", "warpnet"), **streams):
    command = [sys.executable, *launcher, *map(str, arguments), "--device", "cpu"]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **streams)


def column(rows, key):
    return [row[key] for row in rows]


def test_embed_gives_the_same_vectors_in_every_form(run, bert, device):
    expected = wn.load(bert, device="cpu").embed(TEXTS)
    rows, errors = run("embed", *TEXTS[:2], "-m", bert, *TEXTS[2:], device=device)
    assert (column(rows, "input"), column(rows, "index"), errors) == (TEXTS, list(range(7)), "")
    np.testing.assert_allclose(column(rows, "embedding"), expected, atol=1e-4)

    assert run("embed", "-m", bert, "-i", "in.txt", "-o", "out.NPY", "--rows", "rows.jsonl", device=device) == ([], "")
    np.testing.assert_array_equal(np.load("out.NPY"), np.float32(column(rows, "embedding")))
    listed = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert (column(listed, "line"), column(listed, "input")) == ([1, 3, 5, 7, 9, 11, 13], TEXTS)


def test_embed_passes_its_options_on(run, bert):
    expected = wn.load(bert, device="cpu").embed(["-a"], normalize=True, dimensions=8, prompt="z ")
    rows, _ = run("embed", "-m", bert, "--normalize", "--dimensions", "8", "--prompt", "z ", "--", "-a")
    np.testing.assert_allclose(column(rows, "embedding"), expected, atol=1e-6)


def test_an_empty_file_gives_no_rows_and_says_so(run, bert):
    Path("in.txt").write_text("\n")
    _, errors = run("embed", "-m", bert, "-i", "in.txt", "-o", "out.npy")
    assert np.load("out.npy").shape == (0, 64)
    assert errors == "warpnet: warning: in.txt holds no inputs\n"


def test_one_warning_totals_the_inputs_cut(run, bert):
    _, errors = run("embed", "-m", bert, "-i", "in.txt", "--max-length", "4")
    (warning,) = errors.splitlines()
    assert "4 inputs were cut" in warning


def test_rerank_orders_across_chunks(run, reranker, device):
    expected = wn.load(reranker, device="cpu").rerank("a b", TEXTS, raw=True)
    arguments = ["rerank", "-m", reranker, "a b", "-i", "in.txt", "--raw"]
    kept, _ = run(*arguments, "--keep-order", device=device)
    np.testing.assert_allclose(column(kept, "score"), expected, atol=1e-4)
    best_first = sorted(kept, key=lambda row: -row["score"])
    assert run(*arguments, device=device)[0] == best_first
    assert run(*arguments, "--top-k", "2", device=device)[0] == best_first[:2]


def test_classify_texts_and_pairs(run, bert, device):
    model = wn.load(bert, device="cpu")
    Path("in.csv").write_text("Key;Text;Other\n7;a b;c\n8;d;e f\n")
    for extra, inputs in [([], ["a b", "d"]), (["--pair-column", "other"], [("a b", "c"), ("d", "e f")])]:
        rows, _ = run("classify", "-m", bert, "-i", "in.csv", "--id-column", "key", "--top-k=2", *extra, device=device)
        assert column(rows, "id") == ["7", "8"]
        for row, expected in zip(rows, model.classify(inputs, top_k=2), strict=True):
            assert row["scores"] == pytest.approx(expected, abs=1e-4)
            assert row["label"] == next(iter(expected))


def test_images_choose_the_image_model_and_a_bad_one_is_named_by_line(run, monkeypatch):
    from PIL import Image

    shutil.copytree(TINY / "vit", "vit")
    Path("vit/preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    monkeypatch.setattr(commands, "IMAGE_CLASSIFIER", "vit")
    Image.linear_gradient("L").save("a.PNG")
    (row,), errors = run("classify", "a.PNG")
    assert errors == ""
    assert row["scores"] == pytest.approx(wn.load("vit", device="cpu").classify("a.PNG"), abs=1e-6)

    Path("in.txt").write_text("a.PNG\n\n" * 4 + "gone.png\n")
    _, errors = run("classify", "-i", "in.txt", status=1)
    assert errors.startswith("warpnet: error: in.txt, line 9: the input ")
    assert "gone.png" in errors


def test_a_late_failure_keeps_the_previous_output(run, bert):
    Path("in.jsonl").write_text('"a"\n' * 7 + '\n"\\ud800"\n')
    Path("out.npy").write_text("previous")
    _, errors = run("embed", "-m", bert, "-i", "in.jsonl", "-o", "out.npy", "--rows", "rows.jsonl", status=1)
    assert errors.startswith("warpnet: error: in.jsonl, line 9: the input ")
    assert Path("out.npy").read_text() == "previous"
    assert sorted(os.listdir()) == ["in.jsonl", "in.txt", "out.npy"]


def test_a_disk_that_fills_at_the_last_write_of_rows_changes_neither_file(bert, tmp_path):
    vectors, rows = tmp_path / "out.npy", tmp_path / "rows.jsonl"
    vectors.write_text("old")
    rows.write_text("old")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # the vector fits, and its row does not

    with start("embed", "-m", bert, "a" * 1500, "-o", vectors, "--rows", rows, preexec_fn=limit_files) as process:
        _, errors = process.communicate()
    assert process.returncode == 1
    assert errors.endswith(b"rows.jsonl: File too large\n")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.npy": "old", "rows.jsonl": "old"}


def test_a_typed_text_that_names_a_file_is_run_with_a_warning(run, bert, reranker):
    for command, model in (["embed"], bert), (["classify"], bert), (["rerank", "a"], reranker):
        rows, errors = run(*command, "in.txt", "-m", model)
        assert column(rows, "input") == ["in.txt"]
        assert "warning: 'in.txt' is a file's name" in errors and "--input" in errors
    assert "the query comes first" in run("rerank", "in.txt", "a", "-m", reranker)[1]
    assert run("embed", ".", "a" * 300, "-m", bert)[1] == ""


ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e\n"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["-i", "in.jsonl"], 1),
        (["-i", f"gone{ESCAPES}.txt"], 1),
        (["-i", f"empty{ESCAPES}.txt"], 0),
        (["a", "-m", f"./gone{ESCAPES}"], 1),
        (["a", "-o", f"gone{ESCAPES}/out.npy"], 1),
        (["a", f"--gone{ESCAPES}"], 2),
    ],
)
def test_no_message_sends_control_characters_to_the_terminal(run, bert, arguments, status):
    Path("in.jsonl").write_text('["\x1b[2J"]')
    Path(f"empty{ESCAPES}.txt").touch()
    _, errors = run("embed", "-m", bert, *arguments, status=status)
    assert errors.removesuffix("\n").isprintable()
    assert "\\x1b" in errors or "\\u001b" in errors


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["embed", "-i", "gone.txt"], 1, "gone.txt: No such file"),
        (["embed", "-i", "."], 1, ".: Is a directory"),
        (["embed", "-i", "in.txt", "--column", "body"], 1, "in.txt, line 1: no column is called 'body'"),
        (["embed", "a", "-i", "in.txt"], 2, "--input reads a file"),
        (["embed", "a", "-o", "out.csv"], 2, "--output must end in .npy or .jsonl"),
        (["embed", "-i", "x.jsonl", "-o", "./x.jsonl"], 2, "--output would overwrite --input"),
        (["embed", "a", "--dimensions", "65"], 1, "from 1 to 64"),
        (["embed", "a", "--dimensions", "0"], 2, "from 1 up"),
        (["embed", "a", "--encoding", "hex"], 2, "not an encoding"),
        (["embed", "a", "--nromalize"], 2, "unrecognised arguments: --nromalize"),
        (["embed", "a", "--device", "gpu"], 1, "unknown device 'gpu'"),
        (["rerank", "a", "b"], 1, "gives 3 scores for a pair"),
        (["rerank"], 2, "QUERY"),
    ],
)
def test_a_refusal_is_one_line(run, bert, arguments, status, message):
    rows, errors = run(*arguments, "-m", bert, status=status)
    (line,) = errors.splitlines()
    assert message in line
    assert rows == []


def test_standard_input_in_any_locale(bert):
    with start("embed", "-m", bert, "-i", "-", stdin=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}) as process:
        output, errors = process.communicate("é a\r\n\r\nb".encode("utf-16"))
    rows = [json.loads(line) for line in output.splitlines()]
    assert (column(rows, "input"), column(rows, "line"), errors) == (["é a", "b"], [1, 3], b"")


def test_a_piped_table_is_announced_and_reads_with_its_format(bert):
    def inputs_and_errors(*options):
        with start("embed", "-m", bert, *options, stdin=subprocess.PIPE) as process:
            output, errors = process.communicate(gzip.compress(b"id,text\n1,a\n2,b\n"))
        return column(map(json.loads, output.splitlines()), "input"), errors.decode()

    inputs, errors = inputs_and_errors()
    assert inputs == ["id,text", "1,a", "2,b"]
    assert "standard input looks like a table" in errors and "--format csv" in errors
    assert inputs_and_errors("--format", "csv") == (["a", "b"], "")


def test_a_closed_pipe_ends_quietly(bert, tmp_path):
    (tmp_path / "in.txt").write_text("a\n" * 5000)
    with start("embed", "-m", bert, "-i", tmp_path / "in.txt") as process:
        assert json.loads(process.stdout.readline())["index"] == 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_ends_quietly_and_keeps_the_previous_output(bert, tmp_path, number):
    output = tmp_path / "out.npy"
    output.write_text("previous")
    with start("embed", "-m", bert, "-i", "-", "-o", output, stdin=subprocess.PIPE) as process:
        process.stdin.write(b"a\n" * 5000)
        process.stdin.flush()
        while not any(path.stat().st_size > 1000 for path in tmp_path.iterdir()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(number)
        assert (process.wait(60), process.stderr.read()) == (128 + number, b"")
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "previous"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("command", "name", "lines"), [(["embed"], "out.npy", 100_000), (["rerank", "a"], "out.jsonl", 25_000)]
)
def test_ten_times_the_lines_take_no_more_memory(smallest, tmp_path, command, name, lines):
    script = "from warpnet.cli import main; assert main() == 0; print(open('/proc/self/status').read())"
    peaks, output = [], tmp_path / name
    for count in (lines, 10 * lines):
        (tmp_path / "in.txt").write_text("a\nb\n" * (count // 2))
        with start(*command, "-m", smallest, "-i", tmp_path / "in.txt", "-o", output, launcher=("-c", script)) as job:
            status, errors = job.communicate()
        assert job.returncode == 0, errors
        peaks.append(int(status.split(b"VmHWM:")[1].split()[0]) << 10)
        assert (len(np.load(output)) if name == "out.npy" else output.read_bytes().count(b"\n")) == count
    # Keeping as much as one pointer for each of 900,000 further lines would take 7 MB.
    assert peaks[1] - peaks[0] < 4e6


@pytest.mark.hub
def test_the_default_models(run):
    rows, _ = run("embed", "A cat sleeps", "A kitten naps", "Rates rose")
    cat, kitten, rates = np.array(column(rows, "embedding"))
    assert cat @ kitten > 0.5 > cat @ rates
    rows, _ = run("rerank", "What is the capital of France?", "Bears hibernate.", "Paris is France's capital.")
    assert column(rows, "index") == [1, 0]
    assert column(run("classify", "A wonderful film", "A dreadful film")[0], "label") == ["POSITIVE", "NEGATIVE"]

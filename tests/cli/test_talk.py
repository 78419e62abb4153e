"""`generate` and `chat` print the library's text, and their speed apart from it."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tasks import scripted
from warpnet.cli import main, talk

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.make_folder(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def run(capsys, monkeypatch, folder):
    def run(*arguments, typed=b"", status=0, device="cpu", model=folder):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed)), "utf-8"))
        assert main([*arguments, "-m", str(model), "--device", device, "--dtype", "float32"]) == status
        return capsys.readouterr()

    return run


def prompt_sizes(errors):
    return [int(size) for size in re.findall(r"prompt of (\d+)", errors)]


def test_generate(run, device):
    output, errors = run("generate", "s", device=device)
    assert output == "t🌞u\n"
    assert re.fullmatch(
        r"\[7 tokens; [\d,.]+ tokens/s; first after [\d,]+ ms; prompt of 3, 0 from the cache\]\n", errors
    )


def test_generate_passes_its_options_on(run):
    assert run("generate", "-", "--stop", "y", "--stop", "ND", "-q", typed=b"g") == ("xE\n", "")
    assert run("generate", "g", "--chat").out == run("generate", "g", "--system", "x").out == "a b\n"
    output, errors = run("generate", "g", "-n", "1")
    assert (output, errors[:9], errors[-25:]) == ("xE\n", "[1 token;", "cut at the length limit]\n")
    sampled = ["generate", "d", "-n", "50", "-t", "3", "--top-k", "2", "--seed", "1"]
    assert run(*sampled).out == run(*sampled).out
    assert set(run(*sampled).out) == set("ab\n")


def test_speculation_and_a_memory_ceiling(run):
    output, errors = run("generate", "l", "-n", "20", "--speculate", "ngram", "--draft-tokens", "3", "--max-memory=1GB")
    assert output == "ml" * 10 + "\n"
    assert re.search(r"; 1\d of \d\d guesses kept;", errors)
    assert "max_memory" in run("chat", "--max-memory", "1kB", status=1).err
    assert "needs speculate" in run("chat", "--draft-tokens", "2", status=1).err


@pytest.mark.parametrize("command", [("generate", "-"), ("chat",)], ids=["generate", "chat"])
def test_piped_text_may_be_saved_in_any_usual_way(run, command):
    def seen(typed, *options):
        output, errors = run(*command, *options, typed=typed)
        return output, prompt_sizes(errors)

    expected = seen(b"hi\ng")
    for encoding in ("utf-8-sig", "utf-16"):
        assert seen("hi\r\ng".encode(encoding)) == expected
    assert seen("hi\ng".encode("utf-32-be"), "--encoding", "utf-32-be") == expected


def test_a_prompt_that_names_a_file_is_run_with_a_warning(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s").touch()
    output, errors = run("generate", "s", "-q")
    assert output == "t🌞u\n"
    assert "'s' is a file's name" in errors and "generate - < FILE" in errors


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_file_of_prompts_keeps_its_order_across_chunks(run, tmp_path, monkeypatch, device):
    monkeypatch.setattr(talk, "CPU_PROMPTS", 2)
    monkeypatch.setattr(talk, "GPU_PROMPTS", 2)
    (prompts := tmp_path / "prompts.txt").write_text("l\ng\n\ns\n")
    output, errors = run("generate", "--input", str(prompts), "-n", "8", device=device)
    keys = ("index", "line", "input", "reply", "finish_reason", "prompt_tokens", "reply_tokens")
    assert rows_of(output) == [
        dict(zip(keys, values, strict=True))
        for values in [
            (0, 1, "l", "mlmlmlml", "length", 3, 8),
            (1, 2, "g", "xENDyz", "stop", 3, 5),
            (2, 4, "s", "t🌞u", "stop", 3, 7),
        ]
    ]
    assert re.fullmatch(r"\[3 prompt\(s\); 20 tokens; [\d,.]+ tokens/s; 1 cut at the length limit\]\n", errors)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'key;text;Prompt\r\n7;s;"s\nd"\r\n'.encode("utf-16"), []),
        ("a.jsonl", b'{"key": "7", "question": "s\\nd"}', []),
        ("a.json", b'[{"key": "7", "prompt": "s", "ask": "s\\nd"}]', ["--column", "ask"]),
    ],
)
@pytest.mark.parametrize("settings", [["-t", "3", "--top-k", "2", "--seed", "1"], ["--system", "x"], ["--stop", "a"]])
def test_a_prompt_in_a_file_gets_the_reply_of_a_typed_one(run, tmp_path, name, content, options, settings):
    (prompts := tmp_path / name).write_bytes(content)
    files = ["-i", str(prompts), "--id-column", "key", "-o", str(replies := tmp_path / "replies.jsonl"), *options]
    assert run("generate", *files, *settings, "-n", "20", "-q") == ("", "")
    (row,) = rows_of(replies.read_text())
    output, errors = run("generate", *settings, "-n", "20", "s\nd")
    assert (row["id"], row["reply"], row["prompt_tokens"]) == ("7", output.removesuffix("\n"), *prompt_sizes(errors))


def test_a_refused_prompt_is_named_by_line_and_the_previous_output_stays(run, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(f"g\n\n{'g' * 300}\n")
    (replies := tmp_path / "replies.jsonl").write_text("old")
    errors = run("generate", "-i", str(prompts), "-o", str(replies), status=1).err
    assert "prompts.txt, line 3: the input has 302 tokens" in errors
    assert replies.read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROMPT"),
        (["g", "--input", "a.txt"], "either a PROMPT"),
        (["g", "-o", "a.jsonl"], "--output is for a file of prompts"),
        (["-", "--format", "csv"], "--format is for a file of prompts"),
        (["g", "h"], "unrecognised arguments: h"),
        (["-i", "a.jsonl", "-o", "a.jsonl"], "would overwrite --input"),
    ],
)
def test_options_that_do_not_go_together_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *arguments])
    assert message in capsys.readouterr().err


def test_chat_remembers_until_it_is_cleared(run, device):
    output, errors = run("chat", typed=b"h" * 70 + b"\n\nhi\n/clear\nhi\n/exit\nhi\n", device=device)
    assert output == "a b\n" * 3
    assert prompt_sizes(errors) == [79, 79 + 22, 11]
    assert errors.count("tokens/s") == 3
    assert "64 from the cache" in errors.splitlines()[1]


def test_refusals_are_one_message(run, tmp_path):
    no_template = scripted.make_folder(tmp_path, {"tokenizer_config.json": {"chat_template": None}})
    for message, (output, errors) in {
        "top_p must be": run("generate", "g", "--top-p", "2", status=1),
        "the prompt has 302 tokens": run("generate", "g" * 300, status=1),
        "the conversation has 309 tokens": run("chat", typed=b"g" * 300, status=1),
        "standard input, line 1: not valid cp1252": run("chat", typed=b"\x81\n", status=1),
        "the prompt holds the lone surrogate": run("generate", "\udcff", status=1),
        "cannot chat": run("chat", status=1, model=no_template),
        "cannot generate": run("generate", "g", status=1, model=ROOT / "tests/data/tiny/bert"),
    }.items():
        assert (output, errors.count("\n")) == ("", 1)
        assert message in errors


def test_on_a_terminal_ctrl_c_and_refusals_end_only_the_turn(tmp_path):
    template = "{{ messages | map(attribute='content') | join }}"
    files = {"tokenizer_config.json": {"chat_template": template}, "config.json": {"max_position_embeddings": 200_000}}
    keyboard, terminal = os.openpty()
    command = ["-m", "warpnet", "chat", "-m", scripted.make_folder(tmp_path, files), "--device", "cpu", "-n", "99999"]
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            os.write(keyboard, b"\xff\nl\n")
            assert process.stdout.read(2) == b"ml"
            process.send_signal(signal.SIGINT)
            process.stdout.readline()
            os.write(keyboard, b"g\n\x04")
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (process.returncode, output) == (0, b"xENDyz\n")
    assert errors.count(b"warpnet: error: ") == 1
    assert prompt_sizes(errors.decode())[0] > 4

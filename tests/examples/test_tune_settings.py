"""The tuning example keeps only what is faster and accurate, and runs from end to end on a tiny model."""

import math
from types import SimpleNamespace

import pytest

import warpnet as wn
from examples import tune_settings
from examples.tune_settings import Change, Measurement, Workload, measure, objection
from tests.examples.running import run
from tests.tasks import scripted
from tests.tasks.structured import puppet

INT8, NGRAM = Change("quantize", "int8"), Change("speculate", "ngram")
CHANGES = {
    *("speculate=ngram", "quantize=int8", "quantize=int4"),
    *("dtype=float32", "dtype=float16", "dtype=bfloat16", "max_memory=1GB", "max_memory=8GB"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(puppet.make_folder(tmp_path_factory.mktemp("tiny"), "plain"))


def small(folder, device="cpu"):
    return ["--model", folder, "--advisor", folder, "--device", device, "--max-new-tokens", "4", "--trials", "20"]


def table(output):
    """Each proposal's verdict."""
    rows = [line.split(maxsplit=4) for line in output.split("Verdict\n")[1].split("\n\n")[0].splitlines()]
    verdicts = {row[0]: row[4] for row in rows}
    assert len(verdicts) == len(rows)
    return verdicts


@pytest.mark.parametrize(
    ("change", "speedups", "error", "same_replies", "expected"),
    [
        (INT8, [1.3, 1.2, 1.4], 0.01, False, None),
        (INT8, [1.01, 1.05, 1.06], 0.02, True, None),
        (INT8, [3.0, 3.0, 3.0], 0.021, True, "too much error"),
        (INT8, [1.5, 1.5, 0.99], 0.0, True, "lost a round"),
        (INT8, [1.01, 1.04, 9.0], 0.0, True, "within the noise"),
        (NGRAM, [2.0, 2.0, 2.0], 0.0, True, None),
        (NGRAM, [2.0, 2.0, 2.0], 0.0, False, "the replies changed"),
    ],
)
def test_the_rule(change, speedups, error, same_replies, expected):
    assert objection(change, Measurement(speedups, error, same_replies), max_error=0.02) == expected


@pytest.mark.parametrize(("seconds", "speedups"), [([99, 1, 2, 3], [6, 3, 2]), ([1, 3, 12, 1], [2, 0.5])])
def test_the_warm_up_is_not_timed_and_a_lost_round_is_the_last(seconds, speedups):
    runs = {"best": iter([(6, [[1]])] * 4), "new": zip(seconds, [[[1]], [[2]], [[1]], [[1]]], strict=True)}
    workload = SimpleNamespace(error=lambda model: 0.25, new_label=str, run=lambda model, label: next(runs[model]))
    assert measure("best", "new", workload, rounds=3) == Measurement(speedups, 0.25, same_replies=False)


def test_the_error_and_the_length_against_a_model_that_stops_early(tmp_path):
    def stop_early(weights):  # after "?", the end becomes three times as likely as the scripted " a"
        weights["lm_head.weight"][scripted.ID["</s>"], scripted.ID["?"]] = math.log(3)

    (tmp_path / "early").mkdir()
    default = wn.load(scripted.make_folder(tmp_path), device="cpu")
    early = wn.load(scripted.make_folder(tmp_path / "early", change=stop_early), device="cpu")
    workload = Workload(default, ["a", "b", "c"], batch_size=2, max_new_tokens=10)
    assert workload.error(default) == 0
    assert workload.error(early) == pytest.approx(math.log(4) / 3, abs=1e-5)  # one of three tokens falls to 1/4
    assert [len(tokens) for tokens in workload.run(early, "")[1]] == [3, 3, 3]


def test_a_repeat_does_not_find_its_prompt_in_the_cache(folder, monkeypatch):
    model = wn.load(folder, device="cpu")
    workload = Workload(model, ["tide " * 60], batch_size=1, max_new_tokens=2)
    replies, generate_batch = [], model.generate_batch

    def record(prompts, **options):
        replies.extend(generate_batch(prompts, **options))
        return replies[-1:]

    monkeypatch.setattr(model, "generate_batch", record)
    first, second = workload.new_label(), workload.new_label()
    for label in (first, second, second):
        workload.run(model, label)
    assert [reply.reused_tokens > 0 for reply in replies] == [False, False, True]


def test_kept_changes_add_up(folder, monkeypatch, capsys):
    def timed(best, proposed, workload, rounds):
        faster = (best.dtype, best.quantize) != (proposed.dtype, proposed.quantize)
        accurate = proposed.dtype != "float16" and proposed.quantize != "int4"
        return Measurement([2.0 if faster else 1.0], 0.0 if accurate else 1.0, True)

    monkeypatch.setattr(tune_settings, "measure", timed)
    tune_settings.main(small(folder))
    output = capsys.readouterr().out
    kept = {change for change, verdict in table(output).items() if verdict == "kept"}
    assert kept == {"dtype=bfloat16", "quantize=int8"}
    names = {"wn": wn}
    exec(output.split("The fastest settings found:\n")[1], names)
    assert (names["model"].dtype, names["model"].quantize) == ("bfloat16", "int8")


def test_it_says_when_nothing_helps(folder, monkeypatch, capsys):
    monkeypatch.setattr(tune_settings, "MARGIN", math.inf)
    tune_settings.main([*small(folder), "--trials", "2"])
    output = capsys.readouterr().out
    untried = output.split("Not tried: ")[1].split(". ")[0].split(", ")
    assert len(untried) == 5 and {*untried, *table(output)} == CHANGES - {"dtype=float32"}
    assert output.endswith(f"helped. Keep the defaults:\nmodel = wn.load({folder!r}, device='cpu')\n")


def test_every_change_is_proposed_once_and_a_refused_one_is_passed_over(folder, device, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffWhen is high tide?\r\n\r\nAnd low?\r\nWhy?\r\n".encode())
    draft = scripted.make_folder(tmp_path)  # its vocabulary is another
    options = "--prompts", tmp_path / "prompts.txt", "--batch-size", "2", "--draft", draft
    output = run("tune_settings.py", *small(folder, device), *options)
    assert "Prompts: 3, run 2 at a time" in output and "Decode step" in output
    verdicts = table(output)
    refusal = verdicts.pop(f"speculate={draft}")
    assert refusal.startswith(f"refused: the draft model {draft} has 64 tokens")
    assert set(verdicts) == CHANGES - {f"dtype={wn.load(folder, device=device).dtype}"}
    assert all(verdict.startswith(("kept", "rejected: ")) for verdict in verdicts.values())


@pytest.mark.parametrize(("content", "message"), [(b"\n \n", "has no prompts"), (b"caf\xe9", "as UTF-8")])
def test_a_bad_file_of_prompts_is_named(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=f"bad.txt {message}"):
        tune_settings.main(["--prompts", str(tmp_path / "bad.txt")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_as_windows_saves_them(tmp_path, encoding):
    (path := tmp_path / "prompts.txt").write_bytes("Un café?\r\n\r\nTwo\r\n".encode(encoding))
    assert tune_settings.read_prompts(path) == ["Un café?", "Two"]

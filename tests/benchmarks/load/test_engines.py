"""WarpNet and its server through the workloads, each in a fresh process."""

import os
from pathlib import Path

import pytest

import warpnet as wn
from benchmarks.checkpoints import decoders, word_tokenizer
from benchmarks.harness import accuracy
from benchmarks.harness.shapes import TINY_LLAMA
from benchmarks.load import rows
from benchmarks.load.served_engine import ServedEngine
from benchmarks.load.warpnet_engine import WarpNetEngine
from benchmarks.load.workloads import Batch, FirstReply
from benchmarks.trials import load as trials


class Crashing(WarpNetEngine):
    def serve(self, requests):
        os._exit(7)


def run(tmp_path: Path, engine, *workloads):
    folder = decoders.with_tokenizer(tmp_path, TINY_LLAMA, word_tokenizer.files, tmp_path / "words")
    return trials.run(trials.Trial("test", engine, folder, "cpu", TINY_LLAMA.vocabulary, workloads), {})


@pytest.mark.parametrize("engine", [WarpNetEngine, ServedEngine])
def test_replies_are_greedy_and_a_refused_workload_costs_only_itself(tmp_path, engine):
    arrivals, too_long, batch = rows.CPU_SUITES[0].arrivals, Batch(1, 600, 1), Batch(3, 20, 5)
    outcomes = run(tmp_path, engine, arrivals, too_long, batch)
    assert "600 tokens" in outcomes.pop(too_long)
    assert list(outcomes) == [FirstReply(), arrivals, batch]
    assert [len(outcome.seconds) for outcome in outcomes.values()] == [1, 4, 1]
    model = wn.load(decoders.checkpoint(tmp_path, TINY_LLAMA), "cpu")
    for outcome in outcomes.values():
        assert outcome.samples
        for prompt, reply in outcome.samples:
            accuracy.check_greedy("WarpNet", accuracy.forward_shortfalls(model, prompt, reply), limit=1e-3)


def test_a_crash_keeps_the_outcomes_before_it(tmp_path):
    outcomes = run(tmp_path, Crashing, Batch(1, 8, 2), rows.CPU_SUITES[0].arrivals, Batch(2, 8, 2))
    _, before, *after = outcomes.values()
    assert list(before.seconds) == ["call"]
    assert after == ["its process ended with status 7"] * 2

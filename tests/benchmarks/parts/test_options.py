from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.harness import accuracy
from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.parts import options


def test_the_scoring_row(setup):
    figures = options.cases(setup)[0].measure()
    assert (figures.unit, figures.error) == ("MB", "")


@pytest.mark.parametrize("row", ["JSON schema", "log-probabilities"])
def test_the_rows_of_an_option(setup, row):
    found = [case.measure() for case in options.cases(setup) if row in case.name]
    assert {(*figures.ratios, figures.error) for figures in found} == {("plain decoding", "")}


def test_a_reply_that_ignores_the_schema_is_wrong(setup):
    model, _ = options._model(setup)
    start = model.generate('[{"role": "editor", "age": 4', max_new_tokens=9, ignore_eos=True)
    options._check_schema(options.SCHEMA, setup, [SimpleNamespace(token_ids=start.prompt_ids)])
    with pytest.raises(WrongAnswerError, match="schema"):
        options._check_schema(options.SCHEMA, setup, [start])


@pytest.mark.parametrize("fault", ["a step late", "not normalised", "not the likeliest"])
def test_wrong_log_probabilities_are_noticed(setup, fault):
    model, _ = options._model(setup)
    reply = model.generate([5, 6, 7], max_new_tokens=20, ignore_eos=True)
    logits = accuracy.reply_logits(model, reply.prompt_ids, reply.token_ids)
    exact = options._log_softmax(logits)

    def check(rows, ranks=slice(5)):
        chosen = rows[np.arange(20), reply.token_ids]
        top = [{token: row[token] for token in np.argsort(-row)[ranks]} for row in rows]
        given = SimpleNamespace(
            prompt_ids=reply.prompt_ids, token_ids=reply.token_ids, logprobs=chosen, top_logprobs=top
        )
        options._check_logprobs(setup, [given])

    check(exact)
    faults = {
        "a step late": [np.roll(exact, 1, 0)],
        "not normalised": [logits],
        "not the likeliest": [exact, slice(5, 10)],
    }
    with pytest.raises(WrongAnswerError, match="log-probabilities"):
        check(*faults[fault])

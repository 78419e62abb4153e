"""A real mixture of experts against transformers' stored float32 answers."""

import pytest

import warpnet as wn
from tests.tasks.test_references import cases

pytestmark = pytest.mark.hub

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_granite_matches_token_for_token(device):
    model, stored = wn.load(GRANITE, device, "float32"), cases(GRANITE)
    replies = model.generate_batch([case["messages"] for case in stored], max_new_tokens=16)
    assert [reply.prompt_ids for reply in replies] == [case["prompt_ids"] for case in stored]
    assert [reply.token_ids for reply in replies] == [case["greedy_ids"] for case in stored]
    assert [reply.text for reply in replies] == [case["greedy_text"] for case in stored]

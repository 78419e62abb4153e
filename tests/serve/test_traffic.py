"""Shared batches, limits, clients that leave, and the end of the process. The gate holds the models still."""

import json
import signal

import openai
import pytest
from numpy.testing import assert_allclose

from tests.serve.running import Server, answer_of, until

ENDLESS = {"model": "parrot", "prompt": "l", "max_tokens": 190}


def queue_up(server, model, inputs):
    """Sends each input once the one before it is held. The first is running, and the rest wait."""
    server.gate.touch()
    connections = []
    for given in inputs:
        connections.append(server.send("/v1/embeddings", {"model": model, "input": given}))
        server.wait_for("queue_places", len(connections))
    return connections


def assert_right(answer, model, given):
    assert_allclose(answer.body["data"][0]["embedding"], model.embed(given).ravel(), atol=1e-5)


def test_concurrent_requests_share_a_batch(strict, library):
    texts, before = ["a", "b c", "cat", "the cat sat", "d"], strict.metric("batches_total", model="bert")
    connections = queue_up(strict, "bert", texts)
    assert (strict.metric("running"), strict.metric("waiting")) == (1, 4)
    strict.gate.unlink()
    for connection, text in zip(connections, texts, strict=True):
        assert_right(answer := answer_of(connection), library["bert"], text)
        assert answer.body["usage"]["total_tokens"] == len(text.split()) + 2
    assert strict.metric("batches_total", model="bert") - before == 2


def test_concurrent_replies_share_steps(strict):
    before = strict.metric("batches_total", model="parrot")
    strict.gate.touch()
    connections = [strict.send("/v1/completions", ENDLESS | {"max_tokens": 40}) for _ in range(5)]
    strict.wait_for("queue_places", 5)
    strict.gate.unlink()
    assert {answer_of(connection).body["choices"][0]["text"] for connection in connections} == {"ml" * 20}
    assert strict.metric("batches_total", model="parrot") - before < 80


@pytest.mark.parametrize(
    ("inputs", "status"),
    [
        (["a", "b", "c", ["d", "z"], "e"], 500),
        ([[2, 5, 3], [2, 6, 3], [2, 7, 3], [[2, 8, 3], [2, 9999, 3]], [2, 9, 3]], 400),
    ],
)
def test_one_bad_request_in_a_batch_fails_alone(strict, library, inputs, status):
    connections = queue_up(strict, "damaged bert", inputs)
    strict.gate.unlink()
    answers = list(map(answer_of, connections))
    assert [answer.status for answer in answers] == [200, 200, 200, status, 200]
    assert answers[3].message.startswith("input 1 ")
    for index in (0, 1, 2, 4):
        assert_right(answers[index], library["damaged bert"], inputs[index])


def test_overload_gets_429_and_health_still_answers(strict):
    connections = queue_up(strict, "bert", ["a", ["a"]] * 3)
    for given in ("a", ["a"]):
        answer = strict.ask("/v1/embeddings", {"model": "bert", "input": given})
        assert (answer.status, answer.headers["retry-after"]) == (429, "1")
    assert strict.ask("/health").status == 200
    strict.gate.unlink()
    assert [answer_of(connection).status for connection in connections] == [200] * 6


def test_each_prompt_takes_a_place_but_a_request_at_most_half_of_them(strict):
    assert "takes 6" in strict.ask("/v1/completions", ENDLESS | {"prompt": ["l"] * 7}).message
    strict.gate.touch()
    connections = []
    for prompts, places in ((6, 3), (1, 4), (2, 6)):
        connections.append(strict.send("/v1/completions", ENDLESS | {"prompt": ["l"] * prompts, "max_tokens": 2}))
        strict.wait_for("queue_places", places)
    assert strict.ask("/v1/completions", ENDLESS | {"stream": True}).status == 429
    strict.gate.unlink()
    assert [len(answer_of(connection).body["choices"]) for connection in connections] == [6, 1, 2]


def test_a_client_that_leaves_the_queue_is_never_run(strict):
    before, left = strict.metric("batches_total"), strict.metric("requests_total", status="499")
    first, *rest = queue_up(strict, "bert", [["a"] * 200, "b", "c"])
    for connection in (*rest, first):
        connection.close()
    strict.wait_for("queue_places", 0)
    strict.gate.unlink()
    strict.wait_for("running", 0)
    assert (strict.metric("batches_total") - before, strict.metric("requests_total", status="499") - left) == (1, 3)


@pytest.mark.parametrize("when", ["queued", "waiting", "streaming"])
def test_a_client_that_leaves_frees_its_slot_and_cache(strict, when):
    before = strict.metric("generated_tokens_total")
    if when == "queued":
        strict.gate.touch()
    connection = strict.send("/v1/completions", ENDLESS | {"stream": when != "waiting"})
    if when == "streaming":
        response = connection.getresponse()
        assert response.readline().startswith(b"data: ")
        response.close()
    until(lambda: strict.metric("queue_places" if when != "waiting" else "cache_pages") or when == "streaming")
    connection.close()
    strict.wait_for("queue_places", 0)
    strict.gate.unlink(missing_ok=True)
    for gauge in ("running", "waiting", "cache_pages"):
        strict.wait_for(gauge, 0)
    assert strict.metric("generated_tokens_total") - before < ENDLESS["max_tokens"]


def test_the_body_has_a_limit_however_it_is_sent(strict):
    fits = json.dumps({"model": "bert", "input": "a"}).encode().ljust(20000)
    assert strict.ask("/v1/embeddings", fits).status == 200
    for body in (fits + b" ", iter([fits, b" "])):
        assert strict.ask("/v1/embeddings", body).status == 413
    assert strict.ask("/dashboard/move", fits + b" ").status == 413
    assert strict.ask("/v1/embeddings", {"model": "bert", "input": ["a"] * 201}).status == 400


def test_a_client_still_sending_gets_its_413(server):
    with pytest.raises(openai.APIStatusError, match=r"413.*8,388,608 bytes"):
        server.client.embeddings.create(model="bert", input="a" * (20 << 20))


def test_a_large_prompt_is_refused_like_any_other(server):
    assert "at least 400 tokens" in server.ask("/v1/completions", {"model": "parrot", "prompt": "a" * 200_000}).message


def test_a_query_counts_once_for_each_document(server):
    assert server.ask("/v1/rerank", {"query": "a" * 10_000, "documents": ["b"] * 1000}).status == 413


def test_half_a_body(strict):
    head = f"POST /classify HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {strict.key}\r\nContent-Length: 9\r\n"
    left = strict.metric("requests_total", status="499")
    with strict.socket() as stalled, strict.socket() as leaving:
        for connection in (stalled, leaving):
            connection.sendall(f"{head}\r\n{{".encode())
        leaving.close()
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
    strict.wait_for("requests_total", left + 1, status="499")


def test_metrics_count_requests_and_never_hold_a_clients_words(strict):
    names = "requests_total", "request_seconds_count", "input_tokens_total", "generated_tokens_total"
    before = [strict.metric(name, model="parrot") for name in names]
    strict.client.completions.create(model="parrot", prompt="s")
    strict.ask("/v1/completions", {"model": "private words", "prompt": "s"})
    assert [strict.metric(name, model="parrot") - old for name, old in zip(names, before, strict=True)] == [1, 1, 3, 7]
    assert "private" not in strict.ask("/metrics").body


def test_the_wait_after_a_signal_is_bounded(tmp_path, paths):
    with Server(tmp_path, {"parrot": paths["parrot"]}, "--grace=1", rig="gate") as server:
        response = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        server.gate.touch()
        server.process.terminate()
        assert b'"code":"stopping"' in response.read()
        server.gate.unlink()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_what_is_in_flight(tmp_path, paths, library, number):
    def refuses_connections():
        try:
            server.socket().close()
        except ConnectionError:
            return True

    with Server(tmp_path, {name: paths[name] for name in ("bert", "parrot")}, rig="gate") as server:
        stream = server.client.completions.create(model="parrot", prompt="l", max_tokens=100, stream=True)
        server.gate.touch()
        connections = [server.send("/v1/embeddings", {"model": "bert", "input": text}) for text in "ab"]
        server.wait_for("queue_places", 3)
        server.process.send_signal(number)
        until(refuses_connections)
        server.gate.unlink()
        assert "".join(chunk.choices[0].text for chunk in stream) == "ml" * 50
        for connection, text in zip(connections, "ab", strict=True):
            assert_right(answer_of(connection), library["bert"], text)
        assert server.process.wait(30) == 0

"""Clients that stop sending or reading, and work that never ends, hold up no one else and cannot delay the exit."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.serve.running import HELLO, Server, answer_of, until
from tests.tasks import folders, scripted

WIDTH = 1024
LARGE = {"input": ["a"] * 1024}  # its response has over 10 MB, more than the kernel's buffers take


def post(path, body):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def begin_large_response(server):
    connection = server.socket()
    connection.sendall(post("/v1/embeddings", LARGE))
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def read_to_the_end(connection):
    """The number of bytes that come before the server closes the connection."""
    size = 0
    with suppress(ConnectionError):
        while data := connection.recv(1 << 20):
            size += len(data)
    return size


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return {
        "wide": folders.make_folder(
            tmp_path_factory.mktemp("wide"), modules=[folders.pooling(), folders.dense(64, WIDTH)]
        )
    }


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, wide):
    with Server(tmp_path_factory.mktemp("impatient"), wide, "--body-timeout=1", "--max-body=20000") as server:
        yield server


def test_idle_and_half_sent_requests_are_dropped(impatient):
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    refused = b"POST /classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n"
    scripts = [(b"", b""), (b"", health[:20]), (health, health[:20]), (health, b"\r\n"), (refused, b"{")]
    with ExitStack() as stack:
        kept_alive, *connections = (stack.enter_context(impatient.socket()) for _ in range(len(scripts) + 1))
        for connection, (whole, rest) in zip([kept_alive, *connections], [(health, b""), *scripts], strict=True):
            connection.sendall(whole)
            while whole and not connection.recv(1000).endswith(b"}"):
                pass
            connection.sendall(rest)
        assert list(map(read_to_the_end, connections)) == [0] * len(scripts)
        kept_alive.sendall(health)
        assert kept_alive.recv(12) == b"HTTP/1.1 200"


def test_headers_that_trickle_in_are_dropped(impatient):
    with impatient.socket() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        until(lambda: connection.sendall(b"A: b\r\n"))


def test_a_client_that_stops_reading_is_dropped(impatient):
    with begin_large_response(impatient) as connection:
        impatient.wait_for("requests_total", 1, status="499")
        assert impatient.metric("queue_places") == 0
        assert read_to_the_end(connection) < 8 * WIDTH * len(LARGE["input"])


def test_a_slow_reader_gets_everything(impatient):
    connection = impatient.send("/v1/embeddings", LARGE)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    response = connection.getresponse()
    parts = []
    while part := response.read(1 << 18):  # for twice the timeout
        parts.append(part)
        time.sleep(0.05)
    assert len(json.loads(b"".join(parts))["data"]) == len(LARGE["input"])
    connection.close()


@pytest.mark.parametrize("grace", [1, 300])
def test_an_unread_response_counts_against_the_queue_and_does_not_hold_the_exit(tmp_path, wide, grace):
    options = "--max-queue=1", "--body-timeout=300", f"--grace={grace}"
    with Server(tmp_path, wide, *options) as server, begin_large_response(server), server.socket():
        assert server.ask("/v1/embeddings", {"input": "a"}).status == 429
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_template_that_loops_is_stopped_with_an_error(tmp_path, paths):
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (folder := tmp_path / "looping").mkdir()
    scripted.make_folder(folder, {"tokenizer_config.json": {"chat_template": loop}})
    with Server(tmp_path, {"looping": folder, "other": paths["parrot"]}) as server:
        connection = server.send("/v1/chat/completions", {"model": "looping", "messages": HELLO})
        assert server.client.chat.completions.create(model="other", messages=HELLO).choices[0].message.content == "a b"
        answer = answer_of(connection)
        assert (answer.status, "ran for more than" in answer.message) == (500, True)


def test_a_template_that_never_ends_blocks_only_its_own_model(tmp_path, paths):
    models = {"stuck": paths["parrot"], "other": paths["parrot"], "bert": paths["bert"]}
    with Server(tmp_path, models, "--grace=1", rig="stuck template") as server:
        large = [{"role": "user", "content": "a" * 200_000}]
        chats = [{"model": "stuck", "messages": messages} for messages in [HELLO] * 40 + [large]]
        connections = [server.send("/v1/chat/completions", chat) for chat in chats]
        server.wait_for("queue_places", len(chats))
        assert server.client.completions.create(model="other", prompt="g").choices[0].text == "xENDyz"
        assert server.ask("/v1/completions", {"model": "other", "prompt": "a" * 200_000}).status == 400
        assert server.ask("/v1/embeddings", {"model": "bert", "input": "a"}).status == 200
        assert server.ask("/health").status == 200
        server.process.terminate()
        assert {connection.getresponse().status for connection in connections} == {503}
        assert server.process.wait(30) == 0

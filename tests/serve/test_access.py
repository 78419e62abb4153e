"""The key, other origins, and what the log keeps."""

import base64
import json
import re

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.serve.running import Server, until

EMBED = {"model": "bert", "input": "a"}
POSTS = "/v1/embeddings /v1/completions /v1/chat/completions /v1/rerank /classify /dashboard/move /dashboard/log-text"
ROUTES = [
    *((path, {}) for path in (*POSTS.split(), "/dashboard/profile", "/health")),
    *((path, {}) for path in ("/", "/embed", "/rerank", "/predict", "/models/bert", "/models/bert/embed")),
    *((path, None) for path in ("/info", "/models/bert/info", "/openapi.json")),
    *((path, None) for path in ("/v1/models", "/v1/models/bert", "/metrics", "/other", "/health/../metrics")),
]


def first_news(server, **options):
    with connect(f"ws://127.0.0.1:{server.port}/dashboard/feed", proxy=None, **options) as feed:
        return json.loads(feed.recv(30))


@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_every_route_needs_the_key(strict, path, body):
    for offered in (None, "Bearer wrong", "Bearer é", strict.key, f"Bearer {strict.key}x"):
        assert strict.ask(path, body, {"Authorization": offered}).status == 401


def test_health_and_the_page_are_open_and_the_page_holds_no_data(strict):
    assert strict.ask("/health", headers={"Authorization": None}).status == 200
    page = strict.ask("/", headers={"Authorization": None})
    assert (page.status, "parrot" in page.body) == (200, False)
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    with pytest.raises(openai.AuthenticationError):
        strict.client.with_options(api_key="wrong").models.list()


def test_the_websocket_needs_the_key(strict):
    protocol = "key." + base64.urlsafe_b64encode(strict.key.encode()).decode().rstrip("=")
    assert first_news(strict, additional_headers={"Authorization": f"Bearer {strict.key}"})["models"]
    assert first_news(strict, subprotocols=["warpnet", protocol])["models"]
    for options in ({}, {"subprotocols": ["warpnet", "key.d3Jvbmc"]}, {"subprotocols": [protocol], "origin": "null"}):
        with pytest.raises(InvalidStatus, match="403"):
            first_news(strict, **options)


@pytest.mark.parametrize("origin", ["http://other.test", "null", "http://127.0.0.1:1", "http://127.0.0.1"])
def test_other_origins_cannot_drive_it(server, origin):
    for path, body in (("/v1/embeddings", EMBED), ("/dashboard/log-text", {"enabled": True})):
        answer = server.ask(path, body, {"Origin": origin, "Content-Type": "text/plain"})
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (403, None)
    with pytest.raises(InvalidStatus, match="403"):
        first_news(server, origin=origin)


def test_its_own_origin_can(server, strict):
    for host in (f"127.0.0.1:{server.port}", f"localhost:{server.port}", "[::1]:80"):
        assert server.ask("/v1/embeddings", EMBED, {"Origin": f"http://{host}", "Host": host}).status == 200
    assert strict.ask("/v1/embeddings", EMBED, {"Origin": "https://proxy.test"}).status == 200


def preflight(server, path, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    return server.ask(path, None, {"Authorization": None, "Origin": origin, **asked}, "OPTIONS")


def test_an_allowed_origin_can_use_the_api_with_the_key(strict):
    origin = "https://app.test"
    answer = preflight(strict, "/v1/embeddings", origin)
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, origin)
    assert "authorization" in answer.headers["access-control-allow-headers"]
    stream = {"model": "parrot", "prompt": "s", "stream": True}
    for path, body, headers, status in (
        ("/v1/embeddings", EMBED, {}, 200),
        ("/v1/completions", stream, {}, 200),
        ("/v1/embeddings", EMBED, {"Authorization": None}, 401),
    ):
        answer = strict.ask(path, body, {"Origin": origin, **headers})
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, origin)
    for other in ("http://app.test", "https://app.test.other.test", "null"):
        for answer in (preflight(strict, "/embed", other), strict.ask("/v1/embeddings", EMBED, {"Origin": other})):
            assert (answer.status, answer.headers["access-control-allow-origin"]) == (403, None)


def test_even_with_every_origin_allowed_the_dashboard_is_not(tmp_path, paths):
    page = {"Origin": "https://app.test"}
    with Server(tmp_path, {"bert": paths["bert"]}, "--allow-origin=*") as server:
        answer = server.ask("/v1/embeddings", EMBED, page)
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, "*")
        assert server.ask("/v1/embeddings", EMBED, page | {"Host": "other.test"}).status == 403
        assert server.ask("/dashboard/log-text", {"enabled": True}, page).status == 403
        with pytest.raises(InvalidStatus, match="403"):
            first_news(server, origin=page["Origin"])


def test_the_access_log_has_a_line_for_each_request_and_no_secret(server, strict):
    before = len(strict.errors)
    strict.ask("/v1/completions?private", {"model": "parrot", "prompt": "s", "user": "private"})
    strict.ask("/v1/embeddings", {"model": "private", "input": "a"})
    strict.ask("/a%0A%1Bb", None, {"Authorization": "Bearer private"})
    until(lambda: " 401 " in strict.errors[before:])
    lines = [
        re.fullmatch(r"\d{4}-\S+ 127\.0\.0\.1 (.+) [\d.]+ms(.*)", line) for line in strict.errors.splitlines()[-3:]
    ]
    assert [line.groups() for line in lines] == [
        ("POST /v1/completions 200", ' model="parrot" tokens_in=3 tokens_out=7'),
        ("POST /v1/embeddings 404", " code=model_not_found"),
        ("GET /a%0A%1Bb 401", ""),
    ]
    server.ask("/v1/embeddings", EMBED)
    assert "/v1/embeddings" not in server.errors


def test_without_a_key_an_unknown_dns_name_is_refused(server, strict):
    for headers in ({"Host": "other.test"}, {"Host": "other.test:80", "Origin": "http://other.test:80"}):
        assert "--allow-host" in server.ask("/v1/models", None, headers).message
        assert strict.ask("/v1/models", None, headers).status == 200


def test_the_log_omits_text_until_it_is_switched_on(server):
    def logged():
        for body in ({"input": "private"}, {"input": [["private"]]}, {"model": "private"}, {"private": 1}):
            server.ask("/v1/embeddings", EMBED | body)
        server.ask("/private")
        return json.dumps(first_news(server))

    assert "private" not in logged() + server.errors
    server.ask("/dashboard/log-text", {"enabled": True})
    assert "private" in logged()
    server.ask("/dashboard/log-text", {"enabled": False})
    assert "private" not in json.dumps(first_news(server))


def test_the_feed_has_samples(server):
    server.ask("/v1/embeddings", EMBED)
    busy = until(lambda: [sample for sample in first_news(server)["samples"] if sample["models"][0]["requests"]])[-1]
    assert 0 < busy["models"][0]["p50"] <= busy["models"][0]["p95"]
    assert 0 < busy["host"]["memory"] < busy["host"]["memory_limit"]

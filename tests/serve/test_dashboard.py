"""The dashboard in headless Chromium. Any error in its console, or request to another place, fails the test."""

import json
import re
import shutil
import signal
from contextlib import contextmanager

import pytest

import warpnet as wn
from tests.serve import agent
from tests.serve.running import Server
from tests.speech import files, tiny
from tests.tasks import folders, scripted
from tests.tasks.encode import heads

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def opened(browser, server):
    problems = []
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.on("console", lambda note: re.search("Failed to load|WebSocket", note.text) or problems.append(note.text))
        page.goto(server.url)
        yield page
    assert not problems


@pytest.fixture(scope="module")
def rigged(tmp_path_factory, paths):
    """Its parrot says "<b>" in a chat where it would say "b"."""
    parrot = scripted.make_folder(tmp_path_factory.mktemp("markup"))
    tokenizer = scripted.sentencepiece()
    tokenizer["decoder"]["decoders"].insert(0, {"type": "Replace", "pattern": {"String": "b"}, "content": "<b>"})
    folders.update_json(parrot / "tokenizer.json", tokenizer)
    models = {
        "parrot": parrot,
        MARKUP.replace("=", " "): paths["bert"],
        "ranker": paths["org/ranker"],
        "vit": paths["vit"],
    }
    with Server(tmp_path_factory.mktemp("rigged"), models, rig="twin nvml") as server:
        yield server


@pytest.fixture
def page(browser, rigged):
    with opened(browser, rigged) as page:
        expect(page.locator("#link")).to_have_text("Live")
        yield page
        assert page.locator("main img, .said b, .score span b").count() == 0


@contextmanager
def held(server):
    """The server's models stand still."""
    server.gate.touch()
    try:
        yield
    finally:
        server.gate.unlink()


def attempt(page, model, task, text=None):
    page.locator("#trial-model").select_option(index=model)
    page.get_by_role("button", name=task, exact=True).click()
    if text:
        page.locator("#trial-text").fill(text)
    page.get_by_role("button", name="Run").click()


def test_charts_and_hardware(page, rigged):
    for reading in ("Test card", "61 °C", "312 W of 700 W", "12 GiB of 80 GiB", "Busy\u2013"):
        expect(page.locator("#hardware")).to_contain_text(reading)
    rigged.client.completions.create(model="parrot", prompt="l", max_tokens=30)
    latency = page.locator(".chart", has_text="Latency")
    expect(latency.locator("b").first).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(latency.locator(".curve").first).to_be_attached()
    expect(page.locator("#log tbody tr").first).to_contain_text("/v1/completionsparrot1330")
    page.locator("#filter").select_option("vit")
    expect(latency.locator(".curve")).to_have_count(0)


def test_a_chat_stays_text(page):
    page.locator("#trial-text").fill("hi")
    page.keyboard.press("Enter")
    expect(page.locator(".said")).to_have_text(["hi", "a <b>"])
    expect(page.locator("#trial-figures")).to_contain_text("3 tokens")
    page.locator("#trial-text").fill(MARKUP)  # which the parrot has no tokens for
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["hi", "a <b>", MARKUP]
    expect(page.locator("#trial-output .error")).to_contain_text("has token id")
    expect(page.locator(".said")).to_have_text(["hi", "a <b>"])
    expect(page.locator("#trial-text")).to_have_value(MARKUP)


def test_a_users_markup_stays_text(page):
    page.route("**/chat/completions", lambda route: route.fulfill(body="data: [DONE]\n\n"))
    attempt(page, 0, "chat", MARKUP)
    expect(page.locator(".said.user")).to_have_text(MARKUP)


def say(page, text):
    """Sends a chat message, and gives the messages that went to the server."""
    page.locator("#trial-text").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.locator("#trial-text").press("Enter")
    return [message["content"] for message in sent.value.post_data_json["messages"]]


def test_a_chat_shows_reasoning_and_takes_a_schema(tmp_path, browser, paths):
    with Server(tmp_path, {"agent": paths["agent"]}) as server, opened(browser, server) as page:
        expect(page.locator("#link")).to_have_text("Live")
        page.locator("#trial-temperature").fill("0")
        say(page, "hi")
        expect(page.locator("#trial-figures")).to_contain_text("5 tokens")
        expect(page.locator("#trial-output > *")).to_have_text(["hi", f"Reasoning{agent.THOUGHT}", agent.CHATTER])
        for schema, words in (("{", "the schema is not JSON"), ('{"uniqueItems": true}', "uniqueItems")):
            page.get_by_label("JSON schema").fill(schema)
            page.locator("#trial-text").fill("more")
            page.locator("#trial-text").press("Enter")
            expect(page.locator("#trial-output .error")).to_contain_text(words, ignore_case=True)
            expect(page.locator("#trial-text")).to_have_value("more")
            expect(page.locator(".reasoning")).to_have_count(1)
        page.get_by_label("JSON schema").fill(json.dumps(agent.TIDE))
        assert say(page, "more") == ["hi", agent.CHATTER, "more"]
        expect(page.locator(".said").last).to_have_text(json.dumps(agent.ARGUMENTS[0]))
        expect(page.locator(".reasoning")).to_have_count(2)
        page.get_by_role("button", name="embed", exact=True).click()
        expect(page.get_by_label("JSON schema")).to_be_hidden()


def test_a_chat_stopped_before_its_first_token_goes_back_to_the_box(page, rigged):
    page.locator("#trial-tokens").fill("1")  # the parrot could not read its own "<b>"
    say(page, "hi")
    expect(page.locator("#trial-figures")).to_contain_text("1 token,")
    with held(rigged):
        say(page, "wait")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#trial-figures")).to_have_text("Stopped")
    expect(page.locator(".said")).to_have_text(["hi", "a"])
    expect(page.locator("#trial-text")).to_have_value("wait")
    assert say(page, "again") == ["hi", "a", "again"]


def test_a_cut_reply_is_marked_and_the_mark_stays_out_of_the_history(page):
    page.locator("#trial-tokens").fill("1")
    say(page, "hi")
    expect(page.locator("#trial-figures")).to_contain_text("1 token,")
    page.locator("#trial-tokens").fill("9")
    assert say(page, "more") == ["hi", "a", "more"]
    expect(page.locator("#trial-output > *")).to_have_text(["hi", "a", "Cut at the length limit.", "more", "a <b>"])


def test_a_reply_streams_and_can_be_stopped(page, rigged):
    attempt(page, 0, "generate", "l")
    expect(page.locator(".said")).to_contain_text("lmlml")
    with held(rigged):
        page.locator("#trial-tokens").fill("0")  # a bad value must not block Stop
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#log tbody tr").first).to_contain_text("499 client left")
    expect(page.locator(".said + .note")).to_have_text("Stopped.")


def test_a_stop_says_so_and_clears_the_old_result(page, rigged):
    attempt(page, 1, "classify", "the cat")
    expect(page.locator(".score")).to_have_count(3)
    page.locator("#trial-text").fill("a")
    with held(rigged):
        page.locator("#trial-run").dblclick()
        expect(page.locator("#trial-output")).to_have_text("Stopped before there was a result.")
    expect(page.locator("#trial-run")).to_have_text("Run")


def test_a_task_that_is_left_writes_nothing_into_the_next(page, rigged):
    with held(rigged):
        attempt(page, 1, "classify", "the cat")
        page.get_by_role("button", name="embed", exact=True).click()
        expect(page.locator("#log tbody tr").first).to_contain_text("499 client left/classify")
    expect(page.locator("#trial-output")).to_have_text(re.compile("^One text on each line"))
    expect(page.locator("#trial-figures")).to_be_empty()


def test_a_hidden_field_cannot_block_run(page):
    page.locator("#trial-tokens").fill("0")
    attempt(page, 1, "embed", "a")
    expect(page.locator(".score")).to_have_text(["a1.0000"])


@pytest.mark.parametrize(
    ("scores", "widths"), [([-2, -6.5, -11], [100, 52.5, 5]), ([-11], [100]), ([0.9, 0.5, 0.1], [90, 50, 10])]
)
def test_the_bars_of_a_ranking_show_its_order(page, scores, widths):
    results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]
    page.route("**/rerank", lambda route: route.fulfill(json={"results": results, "usage": {"total_tokens": 1}}))
    attempt(page, 2, "rerank")
    expect(page.locator(".score")).to_have_count(len(scores))
    drawn = page.locator(".score .bar i").evaluate_all("bars => bars.map(bar => parseFloat(bar.style.width))")
    assert drawn == pytest.approx(widths)


def test_buttons_keep_the_focus_after_enter(page):
    def press(name, within=page):
        within.get_by_role("button", name=name, exact=True).press("Enter")
        expect(within.get_by_role("button", name=name, exact=True, pressed=True, disabled=False)).to_be_focused()

    press("generate")
    press("5 min")
    for device in ("cuda:0", "cpu"):
        press(device, page.get_by_role("group", name="Device of ranker"))
    page.get_by_role("button", name="Profile").press("Enter")
    expect(page.get_by_role("button", name="Profile", disabled=False)).to_be_focused()
    press(page.get_by_role("button", name="Prefill step").inner_text())


def test_each_encoder_task(page, library, tmp_path):
    attempt(page, 1, "classify", "the cat")
    expected = [f"{label}{score:.4f}" for label, score in library["bert"].classify("the cat").items()]
    expect(page.locator(".score")).to_have_text(expected)
    attempt(page, 1, "embed", f"the cat\n{MARKUP}")
    expect(page.locator(".score")).to_contain_text(["the cat1.0000", MARKUP])
    page.locator("#trial-model").select_option("ranker")
    page.locator("#trial-query").fill("cat")
    attempt(page, 2, "rerank", "a\nthe cat")
    order = (-library["org/ranker"].rerank("cat", ["a", "the cat"])).argsort()
    expect(page.locator(".score > div > span")).to_have_text([["a", "the cat"][index] for index in order])
    folders.pictures()[0].save(picture := tmp_path / "cat.png")
    page.locator("#trial-model").select_option("vit")
    page.locator("#trial-file").set_input_files(picture)
    attempt(page, 3, "classify")
    expect(page.locator(".score").first).to_contain_text(next(iter(library["vit"].classify(picture))))


def test_the_log_shows_text_only_when_asked(page, rigged):
    def ask():
        rigged.ask("/classify", {"model": "ranker", "input": f"cat {MARKUP}"})
        expect(page.locator("#log tbody tr").first).to_contain_text("/classifyranker")

    ask()
    expect(page.locator("#log")).not_to_contain_text("onerror=")
    with page.expect_response("**/log-text"):
        page.get_by_label("Keep users' text").click()
    ask()
    expect(page.locator("#log")).to_contain_text(f"cat {MARKUP}")
    page.get_by_label("Keep users' text").click()
    expect(page.locator("#log")).not_to_contain_text("onerror=")


def test_a_paused_log_loses_its_text_when_another_tab_switches_that_off(browser, page, rigged):
    rigged.ask("/dashboard/log-text", {"enabled": True})
    rigged.ask("/classify", {"model": "ranker", "input": "the private cat"})
    expect(page.locator("#log")).to_contain_text("the private cat")
    page.get_by_label("Pause").check()
    rigged.ask("/v1/rerank", {"model": "ranker", "query": "a", "documents": ["a"]})
    with opened(browser, rigged) as other:
        expect(other.get_by_label("Keep users' text")).to_be_checked()
        other.get_by_label("Keep users' text").click()
        expect(page.locator("#log")).not_to_contain_text("private")
    assert "private" not in page.content()
    expect(page.locator("#log tbody tr").first).to_contain_text("/classify")  # it is still paused


def test_moving_a_model(page, rigged):
    devices = page.get_by_role("group", name="Device of ranker")
    devices.get_by_text("cuda:1").click()
    expect(page.locator("#move-error")).to_have_text("ranker stays on cpu: cuda:1 is broken")
    for device in ("cuda:0", "cpu"):
        devices.get_by_text(device).click()
        expect(devices.get_by_role("button", pressed=True, disabled=False)).to_have_text(device)
        assert rigged.client.models.retrieve("ranker").device == device


def test_kernels_and_roofline_outlast_a_reload(page):
    page.get_by_role("button", name="Profile").click()
    expect(page.locator("#profile svg")).to_contain_text("Decode step")
    page.reload()
    page.get_by_role("button", name="Prefill step").click()
    expect(page.locator("#profile svg")).to_contain_text("Prefill step: 128 tokens")
    expect(page.locator("#profile table")).to_contain_text("attention")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("html").evaluate("node => node.scrollWidth") == 390
    pixels = "svg => parseFloat(getComputedStyle(svg).fontSize) * svg.getScreenCTM().a"
    assert page.locator("#profile svg").evaluate(pixels) > 10


def test_it_asks_for_the_key(browser, strict):
    with opened(browser, strict) as page:
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#key-error")).to_have_text("That is not the key.")
        page.get_by_label("API key").fill(strict.key)
        page.keyboard.press("Enter")
        attempt(page, 0, "classify", "a")
        expect(page.locator(".score")).to_have_count(3)


def test_a_key_submitted_twice_leaves_one_socket(browser, strict):
    with opened(browser, strict) as page:
        sockets = []
        page.on("websocket", lambda socket: sockets.append(socket))
        page.get_by_label("API key").fill(strict.key)
        page.locator("#unlock").evaluate("form => { form.requestSubmit(); form.requestSubmit(); }")
        expect(page.locator("#link")).to_have_text("Live")
        page.locator("#unlock").evaluate("form => form.requestSubmit()")  # and once more, with a socket open
        strict.ask("/v1/embeddings", {"model": "bert", "input": ["a"] * 137})
        expect(page.locator("#log td", has_text=re.compile("^137$"))).to_have_count(1)
        page.wait_for_timeout(2000)  # a socket that was closed must not come back
        expect(page.locator("#log td", has_text=re.compile("^137$"))).to_have_count(1, timeout=1)
        assert [socket.is_closed() for socket in sockets] == [True, False]


def test_a_frozen_server_is_not_shown_as_live(page, rigged):
    rigged.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#link")).to_have_text("Not answering")
        expect(page.locator("#board")).to_have_class("stale")
    finally:
        rigged.process.send_signal(signal.SIGCONT)
    expect(page.locator("#link")).to_have_text("Live")


def test_a_lost_server_is_named_in_plain_words_until_it_is_back(browser, paths, tmp_path):
    models = {"parrot": paths["parrot"]}
    with Server(tmp_path, models) as first, opened(browser, first) as page:
        expect(page.locator("#link")).to_have_text("Live")
        first.process.terminate()
        assert first.process.wait(30) == 0
        say(page, "hi")
        page.get_by_role("button", name="Profile").click()
        page.get_by_role("button", name="cpu").click()
        page.get_by_label("Keep users' text").click()
        expect(page.locator(".error:visible")).to_have_text(["The server cannot be reached."] * 4)
        expect(page.locator("#trial-text")).to_have_value("hi")
        with Server(tmp_path, models, f"--port={first.port}"):
            expect(page.locator("#link")).to_have_text("Live")
            expect(page.locator(".error:visible")).to_have_count(0)


def test_it_follows_a_restart(browser, paths, tmp_path):
    with Server(tmp_path, {"before": paths["bert"]}) as first, opened(browser, first) as page:
        expect(page.locator("#hardware")).to_contain_text("This process")
        first.process.terminate()
        assert first.process.wait(30) == 0  # with the socket still open
        expect(page.locator("#link")).to_have_text("Reconnecting")
        with Server(tmp_path, {"after": paths["parrot"]}, f"--port={first.port}"):
            expect(page.locator("#models b")).to_have_text(["after"])


def test_the_heads_for_tokens(browser, tmp_path):
    models = {task: heads.make_folder(tmp_path / task, task) for task in heads.CLASSES}
    with Server(tmp_path, models) as server, opened(browser, server) as page:
        expect(page.locator("#link")).to_have_text("Live")
        for model, task in (*zip(models, models, strict=True), ("fill_mask", "embed_sparse")):
            page.select_option("#trial-model", model)
            page.locator("#trial-tasks").get_by_text(task, exact=True).click()
            page.fill("#trial-text", "the cat sat [MASK]")
            page.click("#trial-run")
            expect(page.locator("#trial-figures")).to_contain_text("tokens")
            expect(page.locator("#trial-output .score").first).to_be_visible()


def test_an_audio_file_is_transcribed(tmp_path, browser):
    folder, clip = tiny.write("whisper", tmp_path / "whisper"), files.wav(tiny.sound(1.5))
    segments = wn.load(folder, "cpu").transcribe(clip, timestamps=True).segments
    with Server(tmp_path, {"ear": folder}) as server, opened(browser, server) as page:
        expect(page.locator("#link")).to_have_text("Live")
        attempt(page, 0, "transcribe")
        expect(page.locator("#trial-output .error")).to_have_text("choose an audio file first")
        page.get_by_label("Audio file").set_input_files({"name": "a.wav", "mimeType": "audio/wav", "buffer": clip})
        page.get_by_role("button", name="Run").click()
        expect(page.locator(".said")).to_have_text([f"0:{int(start):02} {text}" for start, _, text in segments])
        expect(page.locator("#trial-figures")).to_contain_text("0:01 of spanish")
        page.get_by_role("button", name="Profile", exact=True).click()
        expect(page.locator("#profile")).to_contain_text("cross-attention")

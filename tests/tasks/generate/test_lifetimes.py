"""However a reply or a model ends, what it held is freed and the rest goes on."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

from tests.forking import assert_refused_after_a_fork
from tests.tasks import scripted

ENDLESS = {"max_new_tokens": 10**6}
LONG_CONTEXT = {"config.json": {"max_position_embeddings": 200_000}}


@pytest.fixture
def model(load_scripted, device):
    return load_scripted(LONG_CONTEXT, device)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_freed_early(model):
    """A later request is heard after a cancellation, so once it has ended the pages must be free."""
    assert model.generate("g").text == "xENDyz"
    counters = model._generator.counters()
    assert (counters.running, counters.waiting, counters.held_pages) == (0, 0, 0)


def test_a_stream_that_is_closed_or_dropped(model):
    with model.stream("l", **ENDLESS) as stream:
        assert next(stream) == "m"
    assert (list(stream), stream.generation) == ([], None)
    assert_freed_early(model)
    for _ in model.stream("l", **ENDLESS):
        break
    model.stream("l", **ENDLESS)
    assert_freed_early(model)


@pytest.mark.parametrize("streamed", [False, True])
def test_ctrl_c(model, streamed):
    def interrupt():
        wait_until(lambda: model._generator.counters().generated_tokens > 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        list(model.stream("l", **ENDLESS)) if streamed else model.generate_batch(["l", "m"], **ENDLESS)
    assert_freed_early(model)


def test_callers_join_a_batch_that_is_running(model):
    with model.stream("l", **ENDLESS) as stream:
        next(stream)
        assert model.generate("g").text == "xENDyz"
        assert model._generator.counters().running == 1


def test_an_event_loop_needs_no_thread_for_a_request(model):
    generator = model._generator

    async def answer(prompt, leave_after=None):
        loop, events, text = asyncio.get_running_loop(), asyncio.Queue(), ""

        def hand_over(event):
            loop.call_soon_threadsafe(events.put_nowait, event)

        reply = generator.prepare(prompt, generator.defaults.choose(ENDLESS), hand_over, hand_over)
        generator.submit([reply])
        while (event := await events.get()) is not reply:
            text += event
            if len(text) == leave_after:
                generator.cancel([reply])
        assert reply.result().text == text
        return text, threading.active_count()

    async def serve():
        return await asyncio.gather(answer("l", 3), *(answer("g") for _ in range(100)), return_exceptions=True)

    threads = threading.active_count()
    left, *others = asyncio.run(serve())
    assert "cancelled" in str(left)
    assert {text for text, _ in others} == {"xENDyz"}
    assert max(count for _, count in others) <= threads + 1
    assert_freed_early(model)


def test_deleting_a_model_ends_its_thread_and_frees_its_memory(load_scripted, device):
    model = load_scripted(None, device)
    gc.disable()
    try:
        model.generate("g")
        stream, engine = model.stream("l"), model._generator._engine
        thread, tensors = engine._thread, [engine._cache.tensors.pools[0], model._generator._network.embedding.tokens]
        tensors = list(map(weakref.ref, tensors))
        del model, engine
        assert len("".join(stream)) == scripted.CONTEXT - 3  # a stream keeps what it needs until it ends
        assert not thread.is_alive()
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_a_fork_fails_at_once(load_scripted):
    model = load_scripted(LONG_CONTEXT)
    with model.stream("l", **ENDLESS) as stream:
        assert_refused_after_a_fork(lambda: model.generate("g"), lambda: model.stream("g"), lambda: next(stream))
    assert_freed_early(model)


def python(code, *arguments):
    command = [sys.executable, "-c", f"import sys, warpnet as wn; {code}", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_python_exits_cleanly_in_the_middle_of_a_reply(tmp_path, device):
    code = "stream = wn.load(*sys.argv[1:]).stream('l', max_new_tokens=10**6); print(next(stream))"
    assert python(code, scripted.make_folder(tmp_path, LONG_CONTEXT), device) == "m\n"


def test_generating_while_python_exits_does_not_hang(tmp_path):
    code = """import atexit
def late():
    try:
        model.generate("g")
    except wn.DeviceError as error:
        print(error)
atexit.register(late)
model = wn.load(sys.argv[1], "cpu")
model.generate("g")"""
    assert "Python is exiting" in python(code, scripted.make_folder(tmp_path))


def test_an_encoder_imports_no_engine_jinja_or_other_family(bert_folder):
    unwanted = {"jinja2", "warpnet.engine", "warpnet.quantize", "warpnet.models.families.llama"}
    code = f"wn.load(sys.argv[1], 'cpu').embed('a'); print({unwanted} & set(sys.modules))"
    assert python(code, bert_folder) == "set()\n"

"""WarpNet and a peer take turns on the CPU, in a fresh process. The figures are printed as JSON.

python -m benchmarks.trials.cpu_races decoders KERNELS ROUNDS MODEL DTYPE FILE.gguf
python -m benchmarks.trials.cpu_races encoders ROUNDS ONNX_FOLDER KERNELS...
python -m benchmarks.trials.cpu_races memory LIBRARY FILE.gguf
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import accuracy, corpus
from benchmarks.harness.memory import peak_host_mb
from benchmarks.trials.cpu_encoder import LIBRARIES as ENCODERS
from benchmarks.trials.cpu_encoder import ONNX_BATCH_SIZES

WARPNET, LLAMA_CPP, ONNX = "WarpNet", "llama.cpp", "ONNX Runtime"
PROMPT_TOKENS, SHORT_PROMPT_TOKENS, REPLY_TOKENS, TEXTS = 512, 16, 64, 512
_CHOOSING_ROUNDS = 5  # that find ONNX Runtime's batch size, on all the texts: fewer would favour small batches
_SINGLE_TEXTS = 40
_SINGLE_ROUNDS = 3  # for each round of many texts, since so short a turn is at the mercy of a shared host
_SINGLE_WORDS = 13  # about 16 tokens
_PAUSE_S = 0.15  # in which the last library's threads stop spinning
_MEAN_SHORTFALL = 0.2  # of llama.cpp's tokens under WarpNet's logits, whose weights may be rounded differently
_LEAST_COSINE = 0.995

# The reply to a prompt, the seconds until its first token, and those for each token after.
Generate = Callable[[list[int], int], tuple[list[int], float, float]]


def _warpnet(model: Any) -> Generate:
    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        reply = model.generate(prompt, max_new_tokens=count, temperature=0, ignore_eos=True)
        first = reply.first_token_seconds
        return reply.token_ids, first, (reply.seconds - first) / max(count - 1, 1)

    return generate


def _llama_cpp(path: str, flash_attention: bool) -> Generate:
    import llama_cpp

    cores = len(os.sched_getaffinity(0))
    peer = llama_cpp.Llama(
        path, n_ctx=1024, n_threads=cores, n_threads_batch=cores, flash_attn=flash_attention, verbose=False
    )

    def next_token(tokens: list[int]) -> int:
        peer.eval(tokens)
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),)).argmax())

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        peer.reset()
        began = time.perf_counter()
        reply = [next_token(prompt)]
        first = time.perf_counter()
        while len(reply) < count:
            reply.append(next_token(reply[-1:]))
        return reply, first - began, (time.perf_counter() - first) / max(count - 1, 1)

    return generate


def _medians(rounds: int, entrants: Mapping[str, Callable[[int], float]]) -> dict[str, float]:
    """Each entrant is given the round's number, and returns its time."""

    def after_pause(entrant: Callable[[int], float], number: int) -> float:
        time.sleep(_PAUSE_S)
        return entrant(number)

    times = [{name: after_pause(entrant, number) for name, entrant in entrants.items()} for number in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in entrants}


def _token_ids(path: str) -> list[int]:
    import llama_cpp

    return llama_cpp.Llama(path, vocab_only=True, verbose=False).tokenize(" ".join(corpus.texts(30)).encode())


def decoders(kernels: str, rounds: str, name: str, dtype: str, path: str) -> dict[str, dict[str, float]]:
    """The seconds of a prompt and of a step. llama.cpp has flash attention on or off, whichever is faster for each."""
    import warpnet as wn

    ids, model = _token_ids(path), wn.load(name, "cpu", dtype)
    ours, peers = _warpnet(model), [_llama_cpp(path, flash_attention) for flash_attention in (False, True)]

    def prompt_seconds(generate: Generate, number: int) -> float:
        return generate(ids[number + 2 :][:PROMPT_TOKENS], 1)[1]  # no two start alike, so nothing is cached

    def step_seconds(generate: Generate, number: int) -> float:
        return generate(ids[number + 2 :][:SHORT_PROMPT_TOKENS], REPLY_TOKENS + 1)[2]

    with wn.use_kernels(kernels):
        prompt = ids[:100]
        accuracy.check_greedy(WARPNET, accuracy.forward_shortfalls(model, prompt, ours(prompt, 16)[0]))
        for peer in peers:
            shortfall = accuracy.forward_shortfalls(model, prompt, peer(prompt, 16)[0]).mean(keepdims=True)
            accuracy.check_greedy(f"{WARPNET} or {LLAMA_CPP}", shortfall, _MEAN_SHORTFALL)
        figures = {}
        for key, seconds in ("prompt", prompt_seconds), ("step", step_seconds):
            best = min(peers, key=partial(seconds, number=-1))
            figures[key] = _medians(int(rounds), {WARPNET: partial(seconds, ours), LLAMA_CPP: partial(seconds, best)})
    return figures


def encoders(rounds: str, onnx_folder: str, *raced_kernels: str) -> dict[str, dict[str, float]]:
    """The seconds of many texts and of one, for ONNX Runtime in float32 and for each of WarpNet's ways."""
    import warpnet as wn

    def forced(model: Any, kernels: str, texts: list[str]) -> Any:
        with wn.use_kernels(kernels):
            return model.embed(texts)

    def seconds(embed: Callable[[list[str]], Any], texts: list[str], _: int = 0) -> float:
        began = time.perf_counter()
        embed(texts)
        return time.perf_counter() - began

    def single_seconds(embed: Callable[[list[str]], Any], _: int) -> float:
        return statistics.median(seconds(embed, [text]) for text in singles)

    texts = corpus.texts(TEXTS)
    singles = [" ".join(text.split()[:_SINGLE_WORDS]) for text in texts[:_SINGLE_TEXTS]]
    peers = {str(size): ENCODERS[ONNX](onnx_folder, size) for size in ONNX_BATCH_SIZES}
    by_size = _medians(_CHOOSING_ROUNDS, {size: partial(seconds, peer, texts) for size, peer in peers.items()})
    entrants = {ONNX: peers[min(by_size, key=by_size.__getitem__)]}
    expected = entrants[ONNX](texts[:64])
    for form in (None, "int8"):
        model = wn.load(corpus.MODEL, "cpu", quantize=form)
        for kernels in raced_kernels:
            embed = entrants[f"{form or 'float32'} {kernels}"] = partial(forced, model, kernels)
            tolerance = (2 - 2 * _LEAST_COSINE) ** 0.5 if form else accuracy.FLOAT32_MODEL
            accuracy.check(WARPNET, embed(texts[:64]), expected, tolerance)
    return {
        "many": _medians(int(rounds), {name: partial(seconds, embed, texts) for name, embed in entrants.items()}),
        "one": _medians(
            _SINGLE_ROUNDS * int(rounds), {name: partial(single_seconds, embed) for name, embed in entrants.items()}
        ),
    }


def memory(library: str, path: str) -> float:
    """The peak MB of loading a file, reading a long prompt and replying."""
    if library == WARPNET:
        import warpnet as wn

        generate = _warpnet(wn.load(path, "cpu"))
    else:
        generate = _llama_cpp(path, flash_attention=True)
    generate(list(range(100, 100 + PROMPT_TOKENS)), 16)
    return peak_host_mb()


if __name__ == "__main__":
    trials: dict[str, Callable[..., Any]] = {"decoders": decoders, "encoders": encoders, "memory": memory}
    print(json.dumps(trials[sys.argv[1]](*sys.argv[2:])))

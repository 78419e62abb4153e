"""Texts to vectors with the real all-MiniLM-L6-v2, against sentence-transformers in float16."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from benchmarks.harness import corpus
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.host_timing import host_times
from benchmarks.harness.processes import python_path, run_module
from benchmarks.trials.texts import MANY, ONE, TURNS, checked_calls

_COUNT = 20_000
_BATCH_SIZES = (128, 256, 512)
_PEER = "sentence-transformers"


class _Prepared(NamedTuple):
    texts: list[str]
    mean_tokens: float
    expected: np.ndarray
    encode: Callable[..., object]


def cases(setup: Setup) -> list[Case]:
    """Many texts and one; then both again under tokenizers 1.x, if its folder was given."""
    measures = {"": _same_process}
    if setup.tokenizers_path:
        measures[", tokenizers 1.x"] = partial(_second_process, setup)
    return [
        Case(group + suffix, "all-MiniLM-L6-v2", partial(measure, kind), _prepare, limit_s=90)
        for suffix, measure in measures.items()
        for kind, group in {MANY: f"{_COUNT:,} texts", ONE: "One text"}.items()
    ]


@cache
def _prepare() -> _Prepared:
    import transformers
    from sentence_transformers import SentenceTransformer

    transformers.logging.disable_progress_bar()
    texts = corpus.texts(_COUNT)
    peer = SentenceTransformer(corpus.MODEL, device="cuda")
    expected = peer.float().encode(texts, batch_size=max(_BATCH_SIZES), show_progress_bar=False)
    encode = partial(peer.half().encode, show_progress_bar=False)
    for size in _BATCH_SIZES:  # cuDNN plans each new padded length, which would count against the peer
        encode(texts, batch_size=size)
    encode(texts[corpus.typical(texts)])
    mean_tokens = sum(map(len, peer.tokenizer(texts)["input_ids"])) / len(texts)
    return _Prepared(texts, mean_tokens, expected, encode)


@cache
def _warpnet_calls() -> dict[str, Callable[[], object]]:
    return checked_calls(_prepare().texts, _prepare().expected)


@cache
def _peer_call(kind: str) -> tuple[Callable[[], object], str]:
    """The peer at its best batch size, and a note that describes the case."""
    texts, mean_tokens, _, encode = _prepare()
    if kind == ONE:
        text = texts[corpus.typical(texts)]
        return partial(encode, text), f"{len(text.split())} words"
    calls = {str(size): partial(encode, texts, batch_size=size) for size in _BATCH_SIZES}
    times = host_times(calls, rounds=1)
    best = min(times, key=times.__getitem__)
    return calls[best], f"mean {mean_tokens:.0f} tokens, peer at batch {best}"


@cache
def _times(kind: str) -> dict[str, float]:
    return TURNS[kind]({WARPNET: _warpnet_calls()[kind], _PEER: _peer_call(kind)[0]})


@cache
def _times_under_new_tokenizers(setup: Setup) -> Any:
    """transformers refuses tokenizers 1.x, so WarpNet runs alone in a second process."""
    assert setup.tokenizers_path
    np.save(expected := setup.scratch / "expected.npy", _prepare().expected)
    variables = {"PYTHONPATH": python_path(setup.tokenizers_path)}
    found = run_module("benchmarks.trials.texts", expected, variables=variables, limit_s=45)
    if not found["tokenizers"].startswith("1."):
        raise RuntimeError(f"--tokenizers-path gave tokenizers {found['tokenizers']}, not 1.x")
    return found


def _same_process(kind: str) -> Figures:
    return _figures(kind, _times(kind)[WARPNET], tokenizers.__version__)


def _second_process(setup: Setup, kind: str) -> Figures:
    found = _times_under_new_tokenizers(setup)
    return _figures(kind, found[kind], found["tokenizers"])


def _figures(kind: str, milliseconds: float, version: str) -> Figures:
    rate = f"{1000 * _COUNT / milliseconds:,.0f} texts/s, " if kind == MANY else ""
    note = f"{rate}{_peer_call(kind)[1]}, tokenizers {version}"
    return compare("ms", {**_times(kind), WARPNET: milliseconds}, note)

"""The time that a JSON schema and log-probabilities add to decoding, and the GPU memory that `score` adds."""

import json
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import warpnet as wn
from benchmarks.checkpoints import bpe_tokenizer, decoders
from benchmarks.harness import accuracy, memory, shapes
from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Decoder
from benchmarks.trials.decoder import generate

_PLAIN = "plain decoding"
_ALTERNATIVES = 5
_PROMPT_TOKENS = 32  # short, so that a call's time is that of its decode steps
_ROUNDS = 3
# The mean error of a log-probability, in standard deviations of the logits. Another token's would be off by about 4.
_LOGPROB_ERROR = 0.1

_PERSON = {
    "role": {"enum": ["author", "editor", "reviewer"]},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "active": {"type": "boolean"},
    "phone": {"type": "string", "pattern": "^[0-9]{3}-[0-9]{4}$"},
    "name": {"type": "string", "maxLength": 60},
}
# Every value is bounded, so random weights keep moving through the grammar, and no reply is long enough to end it.
SCHEMA: dict[str, Any] = {
    "type": "array",
    "minItems": 32,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
}
# Without a limit on its length a string's masks are cheap, and random weights seldom leave it. Real use lies between.
_OPEN_SCHEMA = SCHEMA | {"items": SCHEMA["items"] | {"properties": _PERSON | {"name": {"type": "string"}}}}


class _Scale(NamedTuple):
    shape: Decoder
    sequences: int
    reply: int
    scored: int


_SCALES = {"cuda": _Scale(shapes.LLAMA_1B, 64, 256, 8192), "cpu": _Scale(shapes.TINY_LLAMA, 4, 24, 256)}


def cases(setup: Setup) -> list[Case]:
    """`score` comes first, while the model holds no scratch memory that it could reuse."""
    scale = _SCALES[setup.device]
    schema, open_schema = (
        partial(_speed, options={"json_schema": each}, check=partial(_check_schema, each))
        for each in (SCHEMA, _OPEN_SCHEMA)
    )
    logprobs = partial(_speed, options={"logprobs": _ALTERNATIVES, "ignore_eos": True}, check=_check_logprobs)
    rows = [
        ("Scoring, added GPU memory", f"{scale.scored:,} tokens", _score_memory),
        ("Generation options", "JSON schema, batch 1", partial(schema, sequences=1)),
        ("Generation options", f"JSON schema, batch {scale.sequences}", partial(schema, sequences=scale.sequences)),
        (
            "Generation options",
            f"JSON schema with a string of any length, batch {scale.sequences}",
            partial(open_schema, sequences=scale.sequences),
        ),
        (
            "Generation options",
            f"{_ALTERNATIVES} log-probabilities, batch {scale.sequences}",
            partial(logprobs, sequences=scale.sequences),
        ),
    ]
    return [
        Case(group, f"{scale.shape.name}, {name}", partial(measure, setup), partial(_folder, setup), limit_s=60)
        for group, name, measure in rows
    ]


@cache
def _folder(setup: Setup) -> Path:
    shape = _SCALES[setup.device].shape
    return decoders.with_tokenizer(setup.checkpoints, shape, bpe_tokenizer.files, setup.scratch / "options")


@cache
def _model(setup: Setup) -> tuple[wn.Model, Prompts]:
    return wn.load(_folder(setup), setup.device), Prompts(_SCALES[setup.device].shape.vocabulary)


def _speed(
    setup: Setup, sequences: int, options: dict[str, Any], check: Callable[[Setup, list[wn.Generation]], None]
) -> Figures:
    """The whole call's time over its steps. A first round builds the graphs and compiles the schema."""
    model, prompts = _model(setup)
    steps = _SCALES[setup.device].reply
    samples: dict[str, list[float]] = {WARPNET: [], _PLAIN: []}
    for _ in range(1 + _ROUNDS):
        plain = generate(model, prompts.batch(sequences, _PROMPT_TOKENS), steps, ignore_eos=True)
        run = generate(model, prompts.batch(sequences, _PROMPT_TOKENS), steps, **options)
        samples[_PLAIN].append(plain.call_seconds)
        samples[WARPNET].append(run.call_seconds)
    check(setup, run.replies)
    times = {name: 1000 * median(found[1:]) / steps for name, found in samples.items()}
    return compare("ms a step", times, f"the first call took {samples[WARPNET][0]:.2f} s")


def _schema_matcher(folder: Path, schema: dict[str, Any]) -> Any:
    import llguidance

    end = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    tokenizer = llguidance.LLTokenizer((folder / "tokenizer.json").read_text(), eos_token=end)
    return llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema), log_level=0)


def _check_schema(schema: dict[str, Any], setup: Setup, replies: list[wn.Generation]) -> None:
    """Every reply is cut short, so it must be the start of a valid document."""
    matcher = _schema_matcher(_folder(setup), schema)
    for reply in replies:
        if not matcher.deep_copy().consume_tokens(reply.token_ids):
            raise WrongAnswerError(f"a reply does not follow the schema: {reply.text!r:.100}")


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _check_logprobs(setup: Setup, replies: list[wn.Generation]) -> None:
    """The last reply's log-probabilities must be those of `forward`, and its alternatives the likeliest."""
    reply = replies[-1]
    exact = _log_softmax(accuracy.reply_logits(_model(setup)[0], reply.prompt_ids, reply.token_ids))
    best = np.sort(np.partition(exact, -_ALTERNATIVES)[:, -_ALTERNATIVES:])
    errors = []
    for position, (token, alternatives) in enumerate(zip(reply.token_ids, reply.top_logprobs, strict=True)):
        if len(alternatives) != _ALTERNATIVES:
            raise WrongAnswerError(f"a token has {len(alternatives)} alternatives, not {_ALTERNATIVES}")
        given = np.array(list(alternatives.values()))
        chosen_error = abs(reply.logprobs[position] - exact[position, token])
        value_error = np.abs(given - exact[position, list(alternatives)]).mean()
        ranking_error = np.abs(np.sort(given) - best[position]).mean()
        errors.append([chosen_error, value_error, ranking_error])
    _check_error("the log-probabilities", np.mean(errors, axis=0).max() / exact.std(1).mean())


def _check_error(what: str, deviations: float) -> None:
    if not deviations <= _LOGPROB_ERROR:
        raise WrongAnswerError(f"{what} are off by {deviations:.3g} deviations, and {_LOGPROB_ERROR} is allowed")


def _score_memory(setup: Setup) -> Figures:
    """The fall in free memory while one continuation is scored, on a model that has only generated one reply."""
    model, prompts = _model(setup)
    scale = _SCALES[setup.device]
    (reply,) = generate(model, prompts.batch(1, _PROMPT_TOKENS), scale.reply, ignore_eos=True).replies
    tokens = prompts.one(1 + scale.scored)
    with memory.watch(setup.device, poll_s=0.001) as use:
        (whole,) = model.score([tokens[:1]], [tokens[1:]])
    # The logits of so many tokens are too large for `forward`. So a short score is held to it, and the long one to the
    # sum of its halves. Rounding errors add up as a random walk does.
    exact = _log_softmax(accuracy.reply_logits(model, reply.prompt_ids, reply.token_ids))
    deviation = exact.std(1).mean()
    (short,) = model.score([reply.prompt_ids], [reply.token_ids])
    expected = exact[np.arange(scale.reply), reply.token_ids].sum()
    _check_error("a short score's tokens", abs(short - expected) / scale.reply / deviation)
    half = scale.scored // 2
    halves = model.score([tokens[:1], tokens[:half]], [tokens[1:half], tokens[half:]])
    _check_error("a long score's tokens", abs(whole - halves.sum()) / (4 * math.sqrt(scale.scored)) / deviation)
    logits_mb = 4 * scale.scored * scale.shape.vocabulary / 1e6
    return compare("MB", {WARPNET: use.peak_mb()}, f"all the logits in float32 would take {logits_mb:,.0f}")

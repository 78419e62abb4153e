"""N-gram speculation against plain decoding: on a real chat model's replies, and as the cost of one verifying step."""

from dataclasses import replace
from functools import cache, partial
from statistics import median

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import accuracy, chats, shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Decoder
from benchmarks.trials.decoder import generate

_PLAIN = "plain decoding"
_DRAFT_TOKENS = 4
_ROUNDS = {"cuda": 3, "cpu": 1}
_MOST_NEW_TOKENS = {"cuda": 256, "cpu": 24}
# A trained model's logits are far steadier under rounding than a random one's, and a rejected draft may be a near miss.
_REAL_MODEL_SHORTFALL = 0.15


def cases(setup: Setup) -> list[Case]:
    """A row for each chat, and one for the step."""
    groups = {"Speculation, editing and quoting": chats.COPYING, "Speculation, open prompts": chats.OPEN}
    prepare_chats = partial(_chat_models, setup)
    found = [
        Case(group, name, partial(_chat, setup, prompt), prepare_chats, "chats", limit_s=60)
        for group, prompts in groups.items()
        for name, prompt in prompts.items()
    ]
    shape = shapes.TINY_LLAMA if setup.device == "cpu" else shapes.LLAMA_8B
    group = f"Speculation, a step that verifies {1 + _DRAFT_TOKENS} tokens"
    prepare = partial(decoders.checkpoint, setup.checkpoints, shape)
    return [*found, Case(group, shape.name, partial(_verifying_step, setup, shape), prepare, "step", limit_s=90)]


@cache
def _chat_models(setup: Setup) -> tuple[dict[str, wn.Model], wn.Model]:
    """The two models that are timed, and one in float32 that checks their replies."""
    load = partial(wn.load, setup.speculation_model, setup.device)
    return {WARPNET: load(speculate="ngram"), _PLAIN: load()}, load(dtype="float32")


def _chat(setup: Setup, prompt: str) -> Figures:
    """The time of each token after the first. In 16 bits the two replies may part at a near tie."""
    models, reference = _chat_models(setup)
    messages = [{"role": "user", "content": prompt}]
    replies: dict[str, list[wn.Generation]] = {name: [] for name in models}
    for _ in range(1 + _ROUNDS[setup.device]):
        for name, model in models.items():
            replies[name].append(model.generate(messages, max_new_tokens=_MOST_NEW_TOKENS[setup.device], temperature=0))
    for name, found in replies.items():
        shortfalls = accuracy.forward_shortfalls(reference, found[-1].prompt_ids, found[-1].token_ids)
        accuracy.check_greedy(name, shortfalls, _REAL_MODEL_SHORTFALL)
    times = {name: 1e6 * median(map(_seconds_a_token, found[1:])) for name, found in replies.items()}
    last = replies[WARPNET][-1]
    note = f"{len(last.token_ids)} tokens; {last.accepted_tokens} of {last.drafted_tokens} drafted ones were accepted"
    return compare("µs a token", times, note)


def _seconds_a_token(reply: wn.Generation) -> float:
    return (reply.seconds - reply.first_token_seconds) / (len(reply.token_ids) - 1)


def decode_steps(reply: wn.Generation) -> int:
    """The steps after the first token. Each gives one token, and those of its draft that were accepted."""
    return len(reply.token_ids) - 1 - reply.accepted_tokens


def _verifying_step(setup: Setup, shape: Decoder) -> Figures:
    """With a fixed depth, every step verifies a whole draft, whether or not any of it is right."""
    load = partial(wn.load, decoders.checkpoint(setup.checkpoints, shape), setup.device)
    models = {WARPNET: load(speculate="ngram", draft_tokens=_DRAFT_TOKENS), _PLAIN: load()}
    work = shapes.ONE_SEQUENCE
    replies: dict[str, list[wn.Generation]] = {name: [] for name in models}
    for prompt in Prompts(shape.vocabulary).batch(1 + _ROUNDS[setup.device], work.prompt):
        for name, model in models.items():
            replies[name] += generate(model, [prompt], work.reply).replies
    last = replies[WARPNET][-1]
    accuracy.check_greedy(WARPNET, accuracy.forward_shortfalls(models[_PLAIN], last.prompt_ids, last.token_ids))
    times = {
        name: 1000 * median((reply.seconds - reply.first_token_seconds) / decode_steps(reply) for reply in found[1:])
        for name, found in replies.items()
    }
    drafted = last.drafted_tokens / decode_steps(last)
    note = f"{times[WARPNET] / times[_PLAIN]:.3f} times as long, with {drafted:.1f} tokens drafted a step"
    # Near the end of a reply there is no room for a whole draft.
    error = "most steps verified no whole draft, so the time is too short" if drafted < 0.9 * _DRAFT_TOKENS else ""
    return replace(compare("ms a step", times, note), error=error)

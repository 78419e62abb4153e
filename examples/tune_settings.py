"""Lets a local model tune `wn.load` for your prompts, on the GPU if there is one.

python examples/tune_settings.py [--prompts FILE] [--model MODEL]

An *advisor* model reads a profile of the workload and proposes one change at a time, as a tool call. It is not
trusted: each change races the best settings so far, and is kept only if it is faster and within the allowed error.
The advisor and both runners are in memory together.
"""

import argparse
import io
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import warpnet as wn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Correct the spelling: The night train leaves Vienna at eight and arives in Rome the next mornning.",
    "Why is the sky blue?",
]
MARGIN = 1.05  # a smaller speed-up is taken for noise

# The arguments of `wn.load` that may change. Each becomes a tool, with this description and these values.
DESCRIPTIONS = {
    "speculate": "Guess several tokens a step. Helps when decode steps of a few sequences take the time.",
    "quantize": "Shrink the weights. Helps a GPU that is bound by memory, and costs accuracy.",
    "dtype": "Change the precision. 16 bits are faster on a GPU.",
    "max_memory": "Limit the weights and the cache together. Steps get smaller.",
}
VALUES = {
    "speculate": ["ngram"],
    "quantize": ["int8", "int4"],
    "dtype": ["float32", "float16", "bfloat16"],
    "max_memory": ["1GB", "8GB"],
}


class Change(NamedTuple):
    setting: str
    value: str

    def __str__(self) -> str:
        return f"{self.setting}={self.value}"


@dataclass
class Measurement:
    speedups: list[float]  # in each timed round, the best settings' time over the proposal's
    error: float  # in nats a token, against the default settings
    same_replies: bool  # as those of the best settings


class Workload:
    """The user's prompts, and the replies that the default settings give them."""

    def __init__(self, model: wn.Model, texts: list[str], batch_size: int, max_new_tokens: int) -> None:
        self.batches = [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]
        self.replies: list[wn.Generation] = []
        self.lengths: list[int] = []  # of each batch's longest reply
        for batch in self.batches:
            prompts = [as_prompt(model, text) for text in batch]
            replies = model.generate_batch(prompts, max_new_tokens=max_new_tokens, temperature=0)
            self.replies += replies
            self.lengths.append(max(len(reply.token_ids) for reply in replies))
        self.default_logprobs = self.logprobs(model)
        self.numbers = itertools.count(1000)

    def new_label(self) -> str:
        """A start for the prompts that no model has seen. Without one, a repeat would find them in the cache."""
        return f"{next(self.numbers)}. "

    def run(self, model: wn.Model, label: str) -> tuple[float, list[Sequence[int]]]:
        """The seconds taken, and the replies' tokens. Their number is fixed, so stopping early cannot win."""
        replies = []
        start = time.perf_counter()
        for batch, length in zip(self.batches, self.lengths, strict=True):
            prompts = [as_prompt(model, label + text) for text in batch]
            replies += model.generate_batch(prompts, max_new_tokens=length, ignore_eos=True, temperature=0)
        return time.perf_counter() - start, [reply.token_ids for reply in replies]

    def logprobs(self, model: wn.Model) -> list[float]:
        """For each default reply, the mean log-probability that this model gives its tokens."""
        sums = model.score([reply.prompt_ids for reply in self.replies], [reply.token_ids for reply in self.replies])
        return [float(total) / len(reply.token_ids) for total, reply in zip(sums, self.replies, strict=True)]

    def error(self, model: wn.Model) -> float:
        """How far this model moves those log-probabilities, up or down, on average."""
        pairs = zip(self.logprobs(model), self.default_logprobs, strict=True)
        return statistics.mean(abs(new - old) for new, old in pairs)


def as_prompt(model: wn.Model, text: str) -> str | list[dict[str, str]]:
    return [{"role": "user", "content": text}] if model.can_chat else text


def describe(model: wn.Model, workload: Workload) -> str:
    """A profile of the workload, short enough for a small model to read."""
    with wn.profile() as report:
        workload.run(model, workload.new_label())
    prompt_tokens = sum(len(reply.prompt_ids) for reply in workload.replies)
    reply_tokens = sum(len(reply.token_ids) for reply in workload.replies)
    lines = [
        f"{model.name} on {model.device} in {model.dtype}",
        f"Prompts: {len(workload.replies)}, run {len(workload.batches[0])} at a time, "
        f"with {prompt_tokens} tokens in and {reply_tokens} out",
    ]
    total = sum(step.calls * step.op_seconds for step in report.passes)
    for step in sorted(report.passes, key=lambda step: -step.calls * step.op_seconds)[:3]:
        slowest = step.rows[0]
        lines.append(
            f"{step.calls * step.op_seconds / total:.0%} of the time: {step.calls} x {step.title}. "
            f"Slowest op: {slowest.name}, bound by {slowest.bound}"
        )
    return "\n".join(lines)


def make_tools(untried: list[Change]) -> list[dict[str, Any]]:
    """A tool for each setting. Its schema lists only the untried values, so no proposal can come twice."""
    tools = []
    for setting, description in DESCRIPTIONS.items():
        if values := [change.value for change in untried if change.setting == setting]:
            parameters = {
                "type": "object",
                "properties": {"value": {"type": "string", "enum": values}},
                "required": ["value"],
                "additionalProperties": False,
            }
            function = {"name": setting, "description": description, "parameters": parameters}
            tools.append({"type": "function", "function": function})
    return tools


def propose(advisor: wn.Model, profile: str, results: list[str], untried: list[Change]) -> Change:
    """The advisor's next change. A required call is constrained to the schemas, so even a tiny model's is valid."""
    history = "\n".join(results) or "None yet."
    question = f"Profile:\n{profile}\n\nResults so far:\n{history}\n\nChange one setting to make this workload faster."
    reply = advisor.generate(
        [{"role": "user", "content": question}],
        tools=make_tools(untried),
        tool_choice="required",
        parallel_tool_calls=False,
        template_variables={"enable_thinking": False},
        temperature=0,
    )
    if not reply.tool_calls:
        raise SystemExit(f"error: {advisor.name} ran out of tokens before it called a tool; try another --advisor")
    call = reply.tool_calls[0]
    return Change(call.name, call.arguments["value"])


def measure(best: wn.Model, proposed: wn.Model, workload: Workload, rounds: int) -> Measurement:
    """Runs the two in turns, so that a machine that gets busier or warmer slows both."""
    result = Measurement(speedups=[], error=workload.error(proposed), same_replies=True)
    for number in range(rounds + 1):
        label = workload.new_label()
        best_seconds, best_replies = workload.run(best, label)
        seconds, replies = workload.run(proposed, label)
        result.same_replies &= replies == best_replies
        if number == 0:
            continue  # a warm-up, in which the cache grows and a GPU compiles its graphs
        result.speedups.append(best_seconds / seconds)
        if seconds >= best_seconds:
            break  # it must win every round, so the rest would change nothing
    return result


def objection(change: Change, result: Measurement, max_error: float) -> str | None:
    """Why the change must be rejected, or None if it is to be kept."""
    if result.error > max_error:
        return "too much error"
    # `score` never speculates, so the error says nothing about speculation. Its replies must be the same instead.
    if change.setting == "speculate" and not result.same_replies:
        return "the replies changed"
    if min(result.speedups) <= 1:
        return "lost a round"
    if statistics.median(result.speedups) < MARGIN:
        return "within the noise"
    return None


def tune(options: argparse.Namespace, texts: list[str]) -> tuple[dict[str, Any], list[Change]]:
    """The settings that were kept, and the changes that were never tried."""
    settings: dict[str, Any] = {}
    best = wn.load(options.model, device=options.device)
    advisor = wn.load(options.advisor, device=options.device)
    workload = Workload(best, texts, options.batch_size, options.max_new_tokens)
    profile = describe(best, workload)
    print(f"{profile}\n")
    print(f"To be kept, a change must win all {options.rounds} rounds, with a median speed-up of {MARGIN}x or more,")
    print(f"and move the default replies' log-probabilities by at most {options.max_error} nats a token.\n")

    changes = [Change(setting, value) for setting, values in VALUES.items() for value in values]
    if options.draft:
        changes.append(Change("speculate", options.draft))
    untried = [change for change in changes if change not in [("dtype", best.dtype), ("quantize", best.quantize)]]
    results: list[str] = []
    print(f"{'Proposal':<18} {'Speed-up':>8} {'Rounds':>6} {'Error':>7}  Verdict", flush=True)
    for _ in range(min(options.trials, len(untried))):
        change = propose(advisor, profile, results, untried)
        untried.remove(change)
        candidate: dict[str, Any] = settings | {change.setting: change.value}
        proposed: wn.Model | None = None  # frees the last rejected model before the next one loads
        try:
            proposed = wn.load(options.model, device=options.device, **candidate)
            result = measure(best, proposed, workload, options.rounds)
        except wn.WarpNetError as error:
            figures, verdict = f"{'-':>8} {'-':>6} {'-':>7}", f"refused: {error}"
        else:
            figures = f"{statistics.median(result.speedups):>7.2f}x {len(result.speedups):>6} {result.error:>7.4f}"
            if reason := objection(change, result, options.max_error):
                verdict = f"rejected: {reason}"
            else:
                best, settings, verdict = proposed, candidate, "kept"
        results.append(f"{change}: {verdict}")
        print(f"{change!s:<18} {figures}  {verdict}", flush=True)
    return settings, untried


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def read_prompts(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read().split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"error: cannot read {path} as UTF-8 or UTF-16 text: {error}") from None
    texts = [line for line in lines if line.strip()]
    if not texts:
        raise SystemExit(f"error: {path} has no prompts; write one on each line")
    return texts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Let a local model tune wn.load for your prompts.")
    add = parser.add_argument
    add("--prompts", type=Path, help="a text file with a prompt on each line (default: two examples)")
    add("--model", default=MODEL, help="the model to tune (default: %(default)s)")
    add("--advisor", default=MODEL, help="the chat model that proposes changes (default: %(default)s)")
    add("--draft", help="a small model that may be proposed for speculation")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: %(default)s)")
    add("--batch-size", type=positive, default=1, help="prompts that run together (default: %(default)s)")
    add("--max-new-tokens", type=positive, default=24, help="the longest reply (default: %(default)s)")
    add("--trials", type=positive, default=5, help="the most changes to try (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="timings that a change must win (default: %(default)s)")
    add("--max-error", type=float, default=0.02, help="in nats a token (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not options.max_error >= 0:
        parser.error(f"--max-error must be 0 or more, got {options.max_error}")

    settings, untried = tune(options, read_prompts(options.prompts) if options.prompts else PROMPTS)

    if untried:
        print(f"\nNot tried: {', '.join(map(str, untried))}. Raise --trials to try them.")
    print("\nThe fastest settings found:" if settings else "\nNothing that was tried helped. Keep the defaults:")
    keywords = "".join(f", {name}={value!r}" for name, value in ({"device": options.device} | settings).items())
    print(f"model = wn.load({options.model!r}{keywords})")


if __name__ == "__main__":
    try:
        main()
    except wn.WarpNetError as error:
        raise SystemExit(f"error: {error}") from None

"""`warpnet generate` and `warpnet chat`."""

import argparse
import io
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

import warpnet as wn
from warpnet.cli.columns import PROMPT_NAMES
from warpnet.cli.commands import check_outputs
from warpnet.cli.console import printable, say
from warpnet.cli.decoding import read_text, split_lines
from warpnet.cli.formats import unpacked
from warpnet.cli.inputs import Record, warn_of_file_names
from warpnet.cli.job import Job, input_file
from warpnet.cli.outputs import json_line, open_outputs
from warpnet.core.backend import is_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOAD_OPTIONS = (
    "device",
    "dtype",
    "quantize",
    "revision",
    "adapter",
    "speculate",
    "draft_tokens",
    "max_memory",
    "cache_dtype",
)
_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop", "seed")
_FILE_OPTIONS = ("output", "progress", "column", "id_column", "format", "delimiter", "skip", "no_header", "no_quotes")
# Prompts given to the engine at a time. It batches as many as fit, and starts the next whenever a reply ends.
GPU_PROMPTS, CPU_PROMPTS = 2048, 32


def generate(options: argparse.Namespace) -> None:
    """Replies to the prompt that was typed, or to each prompt of a file."""
    if (options.prompt is None) == (options.input is None):
        options.parser.error("give either a PROMPT, or a file of prompts with --input")
    if options.input is None:
        _generate_one(options)
    else:
        _generate_many(options)


def _generate_one(options: argparse.Namespace) -> None:
    """Writes the reply as it comes."""
    for name in _FILE_OPTIONS:
        if getattr(options, name) != options.parser.get_default(name):
            options.parser.error(f"--{name.replace('_', '-')} is for a file of prompts, so it needs --input")
    prompt = "".join(_lines(options)) if options.prompt == "-" else options.prompt
    if options.prompt != "-":
        warn_of_file_names([prompt], "for a prompt on each line, use --input FILE; for one: generate - < FILE")
    _answer(_load(options), _as_prompt(prompt, options), options, [])


def _generate_many(options: argparse.Namespace) -> None:
    """Writes a line of JSON for each prompt, in input order."""
    check_outputs(options, output=(".jsonl",))
    job = Job(input_file(options, PROMPT_NAMES), options.progress)
    with open_outputs(options.output) as (output,):
        model = _load(options)

        def reply_to(chunk: list[Record]) -> "list[wn.Generation]":
            return model.generate_batch([_as_prompt(record.text, options) for record in chunk], **_settings(options))

        started, count, tokens, cut = time.perf_counter(), 0, 0, 0
        for chunk, replies in job.run(CPU_PROMPTS if is_cpu(model.device) else GPU_PROMPTS, reply_to):
            for record, reply in zip(chunk, replies, strict=True):
                output.write(json_line(record.fields() | _reply_fields(reply)))
                count += 1
                tokens += len(reply.token_ids)
                cut += reply.finish_reason == "length"
            output.flush()
        rate = tokens / (time.perf_counter() - started)
    if count and not options.quiet:
        totals = f"{count:,} prompt(s); {tokens:,} tokens; {rate:,.1f} tokens/s; {cut:,} cut at the length limit"
        print(f"[{totals}]", file=sys.stderr)


def _reply_fields(reply: "wn.Generation") -> dict[str, Any]:
    return {
        "reply": reply.text,
        "finish_reason": reply.finish_reason,
        "prompt_tokens": len(reply.prompt_ids),
        "reply_tokens": len(reply.token_ids),
    }


def chat(options: argparse.Namespace) -> None:
    """Answers each line of standard input. On a terminal, Ctrl-C or a refusal ends only the turn."""
    lines = _lines(options)
    model, on_terminal = _load(options), sys.stdin.isatty()
    if not model.can_chat:
        raise wn.UnsupportedError(
            f"{model.name} is not a decoder with a chat template, so it cannot chat; "
            f"choose a model such as {MODEL}, or use 'warpnet generate'"
        )
    if on_terminal:
        loaded = f"{printable(model.name)} on {model.device}"
        print(f"{loaded}. /clear starts afresh; /exit or Ctrl-D leaves.", file=sys.stderr)
    messages = _opening(options)
    for line in filter(None, map(str.strip, _typed_lines() if on_terminal else lines)):
        if line == "/exit":
            return
        if line == "/clear":
            messages = _opening(options)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        pieces: list[str] = []
        try:
            _answer(model, asked, options, pieces)
        except (KeyboardInterrupt, wn.InputError) as error:
            if not on_terminal:
                raise
            if isinstance(error, wn.InputError):
                say("error", str(error))
                continue
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _load(options: argparse.Namespace) -> wn.Model:
    return wn.load(options.model, **{name: getattr(options, name) for name in _LOAD_OPTIONS})


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _OPTIONS}


def _as_prompt(text: str, options: argparse.Namespace) -> str | list[dict[str, str]]:
    """A text to continue, or with `--chat` or `--system` a user's message."""
    is_chat = options.chat or options.system is not None
    return [*_opening(options), {"role": "user", "content": text}] if is_chat else text


def _lines(options: argparse.Namespace) -> Iterator[str]:
    """Standard input. A pipe is decoded as a file is; on a terminal, bad bytes fail only their own prompt."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise wn.InputError("there is no standard input to read; pipe a text in, or run the command on a terminal")
    if not sys.stdin.isatty():
        return _piped_lines(cast(io.BufferedReader, sys.stdin.buffer), options.encoding)
    sys.stdin.reconfigure(errors="surrogateescape")
    return sys.stdin


def _piped_lines(stream: io.BufferedReader, encoding: str | None) -> Iterator[str]:
    name = "standard input"
    with unpacked(stream, name) as source:
        yield from split_lines(read_text(source, name, encoding), name)


def _opening(options: argparse.Namespace) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _typed_lines() -> Iterator[str]:
    """Lines typed at a "> " prompt. If standard output is redirected, that prompt goes to standard error."""
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _answer(model: wn.Model, prompt: Any, options: argparse.Namespace, pieces: list[str]) -> None:
    """Shows a reply and then its speed. `pieces` gains what was shown, even if the reply is interrupted."""
    try:
        stream = model.stream(prompt, **_settings(options))
    except wn.InputError as error:
        if not hasattr(error, "reason"):
            raise
        raise wn.InputError(f"the {'prompt' if isinstance(prompt, str) else 'conversation'} {error.reason}") from None
    with stream:
        try:
            for piece in stream:
                pieces.append(piece)
                _show(piece)
        finally:
            if pieces or stream.generation:
                _show("\n")
    if stream.generation and not options.quiet:
        print(_speed(stream.generation), file=sys.stderr)


def _show(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _speed(reply: "wn.Generation") -> str:
    count = len(reply.token_ids)
    parts = ["1 token" if count == 1 else f"{count:,} tokens"]
    if count > 1:
        parts.append(f"{(count - 1) / (reply.seconds - reply.first_token_seconds):,.1f} tokens/s")
    parts.append(f"first after {reply.first_token_seconds * 1000:,.0f} ms")
    parts.append(f"prompt of {len(reply.prompt_ids):,}, {reply.reused_tokens:,} from the cache")
    if reply.drafted_tokens:
        parts.append(f"{reply.accepted_tokens:,} of {reply.drafted_tokens:,} guesses kept")
    if reply.finish_reason == "length":
        parts.append("cut at the length limit")
    return f"[{'; '.join(parts)}]"

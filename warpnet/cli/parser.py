"""The commands and their options."""

import argparse
import io
from collections.abc import Callable, Sequence
from typing import NoReturn

from warpnet import __version__
from warpnet.cli import commands, heads, info, profile, speech, talk
from warpnet.cli.console import printable
from warpnet.cli.formats import FORMATS
from warpnet.serve import command as serving

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_KEPT = "tokens to keep (default: the model's limit)"
_WINDOW = "tokens in a window (default: the model's limit)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"warpnet: error: {printable(message)}; see '{self.prog} --help'\n")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The options, with `run` set to the command's function. Exits after a usage error or `--help`."""
    parser = _build()
    options, rest = parser.parse_known_args(arguments)
    # argparse fills a list of positional arguments only from those before the next option, and leaves the rest here.
    end = rest.index("--") if "--" in rest else len(rest)
    unknown = [word for word in rest[:end] if word.startswith("-") and " " not in word] if "texts" in options else rest
    if unknown:
        options.parser.error(f"unrecognised arguments: {' '.join(unknown)}")
    if rest:
        options.texts = [*options.texts, *rest[:end], *rest[end + 1 :]]
    return options


def _build() -> argparse.ArgumentParser:
    parser = _Parser(prog="warpnet", description="Run Hugging Face models on WarpNet's CUDA kernels, or on NumPy.")
    parser.add_argument("--version", action="version", version=f"warpnet {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        sub = choices.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(run=run, parser=sub)
        devices = "auto (default: a GPU if there is one), cpu, cuda or cuda:N; cuda:0,cuda:1 splits a decoder"
        sub.add_argument("--device", default="auto", help=devices)
        sub.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), help="default: what suits the device")
        sub.add_argument("--quantize", choices=("int8", "int4", "fp8"), help="store the weights in fewer bits")
        if name != "info":
            sub.add_argument("--adapter", help="a LoRA adapter's hub name or folder, to merge into the model")
        return sub

    embed = command("embed", commands.embed, "turn texts into vectors")
    _add_job_options(embed, "TEXT", EMBEDDER, "FILE.npy or FILE.jsonl")
    embed.add_argument("--rows", metavar="FILE", help="also write FILE.jsonl, which gives each vector's line and text")
    embed.add_argument("--normalize", action=argparse.BooleanOptionalAction, help="scale vectors to unit length")
    embed.add_argument("--dimensions", type=_at_least(1), metavar="N", help="keep each vector's first N numbers")
    kinds = embed.add_mutually_exclusive_group()
    kinds.add_argument("--sparse", action="store_true", help="give a SPLADE model's token ids and their weights")
    kinds.add_argument("--tokens", action="store_true", help="give a vector for each token")
    prompts = embed.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", metavar="TEXT", help="put this before every input, such as 'query: '")
    prompts.add_argument("--prompt-name", metavar="NAME", help="use one of the model's saved prompts")

    rerank = command("rerank", commands.rerank, "rank documents by how well they answer a query")
    rerank.add_argument("query", metavar="QUERY")
    _add_job_options(rerank, "DOCUMENT", RERANKER, "FILE.jsonl")
    rerank.add_argument("--raw", action="store_true", help="give logits, without the model's activation")
    order = rerank.add_mutually_exclusive_group()
    order.add_argument("--top-k", type=_at_least(1), metavar="K", help="give only the K best documents")
    order.add_argument("--keep-order", action="store_true", help="give documents in input order, not best first")

    classify = command("classify", commands.classify, "label texts, pairs of texts or images")
    default = f"{commands.TEXT_CLASSIFIER}, or {commands.IMAGE_CLASSIFIER} if the first input names an image"
    _add_job_options(classify, "TEXT_OR_IMAGE", default, "FILE.jsonl")
    classify.set_defaults(model=None)
    classify.add_argument("--top-k", type=_at_least(1), default=5, metavar="K", help="labels to give (default: 5)")
    classify.add_argument("--pair-column", metavar="NAME", help="the column with each pair's second text")

    tag = command("tag", heads.tag, "find entities, such as names and places, in texts")
    _add_job_options(tag, "TEXT", heads.TAGGER, "FILE.jsonl", _WINDOW)
    strategies = "simple", "first", "max", "average"
    tag.add_argument("--aggregation", choices=strategies, default="simple", help="all but simple keep words whole")

    answer = command("answer", heads.answer, "find the answer to a question in each context")
    _add_job_options(answer, "QUESTION CONTEXT", heads.READER, "FILE.jsonl", "tokens in a window (default: 384)")
    answer.add_argument("--question-column", dest="pair_column", metavar="NAME", help="holds each context's question")
    answer.add_argument("--max-answer-tokens", type=_at_least(1), default=15, metavar="N", help="default: 15")

    fill = command("fill-mask", heads.fill_mask, "guess the tokens that masks such as [MASK] stand for")
    _add_job_options(fill, "TEXT", heads.FILLER, "FILE.jsonl", _WINDOW)
    fill.add_argument("--top-k", type=_at_least(1), default=5, metavar="K", help="tokens to give (default: 5)")

    _add_speech_options(command("transcribe", speech.transcribe, "write down the speech in audio files"))

    generate = command("generate", talk.generate, "continue a text or answer a question, or a file of them")
    generate.add_argument("prompt", nargs="?", metavar="PROMPT", help="- is standard input")
    _add_talk_options(generate)
    _add_file_options(generate, "prompt", "FILE.jsonl")
    generate.add_argument("--chat", action="store_true", help="answer the prompt as a user's message")

    chat = command("chat", talk.chat, "hold a conversation, a line at a time")
    _add_talk_options(chat)
    chat.add_argument("--encoding", type=_encoding, help="of text piped in (default: found as for an input file)")

    measure = command("profile", profile.run, "show where a model's time goes, op by op")
    measure.add_argument("texts", nargs="*", default=[], metavar="TEXT_OR_IMAGE", help="default: made-up inputs")
    measure.add_argument("-m", "--model", default=EMBEDDER, help=f"a hub name or a folder (default: {EMBEDDER})")
    measure.add_argument("--revision", help="the model's branch, tag or commit")
    measure.add_argument("-b", "--batch", type=_at_least(1), metavar="N", help="made-up inputs (default: 1)")
    measure.add_argument("-l", "--length", type=_at_least(1), metavar="N", help="tokens in each (default: 128)")
    measure.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=".html, .json or .svg")

    serve = command("serve", serving.serve, "serve models over HTTP, with a dashboard")
    serving.add_options(serve, _at_least)
    _add_engine_options(serve)

    command("info", info.report, "show the build, the driver, the GPUs and the kernels in use")
    return parser


def _add_job_options(sub: argparse.ArgumentParser, inputs: str, model: str, output: str, limit: str = _KEPT) -> None:
    sub.add_argument("texts", nargs="*", default=[], metavar=inputs)
    sub.add_argument("-m", "--model", default=model, help=f"a hub name or a folder (default: {model})")
    sub.add_argument("--revision", help="the model's branch, tag or commit")
    sub.add_argument("--max-length", type=_at_least(1), metavar="N", help=limit)
    _add_file_options(sub, "text", output)


def _add_file_options(sub: argparse.ArgumentParser, column: str, output: str) -> None:
    sub.set_defaults(pair_column=None)
    sub.add_argument("-o", "--output", default="-", metavar="FILE", help=f"{output} (default: standard output)")
    sub.add_argument("--progress", action=argparse.BooleanOptionalAction, help="show a bar (default: on a terminal)")

    files = sub.add_argument_group("input files")
    extensions = ", ".join(f".{name}" for name in FORMATS)
    files.add_argument("-i", "--input", metavar="FILE", help=f"{extensions}; may be gzipped; - is standard input")
    files.add_argument("-c", "--column", metavar="NAME", help=f"the column or JSON key to read (default: {column})")
    files.add_argument("--id-column", metavar="NAME", help="a column or JSON key to copy to the output as 'id'")
    files.add_argument("--format", type=str.lower, choices=FORMATS, help="default: from the extension, else txt")
    files.add_argument("--encoding", type=_encoding, help="default: found among UTF-8, UTF-16, UTF-32 and Windows-1252")
    files.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help="default: found among , ; tab and |")
    files.add_argument("--skip", type=_at_least(0), default=0, metavar="N", help="leave out the first N lines")
    files.add_argument("--no-header", action="store_true", help="the table has no header; its columns are 1, 2, ...")
    files.add_argument("--no-quotes", action="store_true", help="quotation marks in the table are ordinary text")


def _add_speech_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("texts", nargs="+", metavar="FILE", help="WAV, FLAC, MP3, Ogg, M4A, WebM or a video; - is standard input")
    add("-m", "--model", default=speech.MODEL, help=f"a hub name or a folder (default: {speech.MODEL})")
    add("--revision", help="the model's branch, tag or commit")
    add("-o", "--output", default="-", metavar="FILE", help=".txt, .srt, .vtt or .jsonl (default: standard output)")
    add("--format", type=str.lower, choices=speech.FORMATS, help="default: from the output's extension, else txt")
    add("-l", "--language", help="the spoken language, such as es or spanish (default: detected)")
    add("--translate", action="store_true", help="write English, whatever is spoken")
    add("--timestamps", action="store_true", help="in txt, give each phrase a line with its times")
    add("--prompt", metavar="TEXT", help="show the model names and spellings")
    add(
        "-t",
        "--temperature",
        type=float,
        metavar="T",
        help="from 0 to 1 (default: 0, and more for a window that loops)",
    )
    add("--sequential", action=argparse.BooleanOptionalAction, help="one window after another (default: up to 2 min)")
    add("--max-memory", metavar="SIZE", help="a ceiling on the model's weights, cache and scratch, such as 6GB")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a bar (default: on a terminal)")


def _add_engine_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument_group("speed and memory").add_argument
    add("--speculate", metavar="ngram|MODEL", help="guess tokens ahead, from the text so far or with a draft model")
    add("--draft-tokens", type=_at_least(1), metavar="N", help="tokens to guess at a time (default: as many as pay)")
    add("--cache-dtype", choices=["fp8"], help="keep keys and values in 8 bits, which halves a GPU's cache")
    add("--max-memory", metavar="SIZE", help="a ceiling on a model's weights, cache and scratch, such as 6GB")


def _add_talk_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "-m", "--model", default=talk.MODEL, help=f"a hub name, a folder or a GGUF file (default: {talk.MODEL})"
    )
    sub.add_argument("--revision", help="the model's branch, tag or commit")
    sub.add_argument("--system", metavar="TEXT", help="start the chat with this system message")
    sub.add_argument("-n", "--max-new-tokens", type=_at_least(1), metavar="N", help="the most tokens in a reply")
    sub.add_argument("--stop", action="append", metavar="TEXT", help="end a reply before this; may be repeated")
    sub.add_argument("-q", "--quiet", action="store_true", help="leave out the line that gives tokens/s")
    _add_engine_options(sub)

    sampling = sub.add_argument_group("sampling (default: as the model's generation_config.json says)")
    sampling.add_argument("-t", "--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    sampling.add_argument("--top-k", type=_at_least(0), metavar="K", help="choose among the K likeliest; 0 is off")
    sampling.add_argument("--top-p", type=float, metavar="P", help="choose among the likeliest that add up to P")
    sampling.add_argument("--min-p", type=float, metavar="P", help="drop tokens under P times the best's probability")
    sampling.add_argument("--repetition-penalty", type=float, metavar="R", help="above 1, discourages repeats")
    sampling.add_argument("--seed", type=_at_least(0), metavar="N", help="makes sampling repeatable")


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 10**18:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, got {text!r}")
        return int(text)

    return number


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding such as utf-8, cp1251 or shift_jis") from None
    return name


def _delimiter(text: str) -> str:
    delimiter = "\t" if text.lower() in ("tab", "\\t") else text
    if len(delimiter) != 1 or delimiter in '" \r\n':
        raise argparse.ArgumentTypeError(f"expected 'tab' or one character other than a quote or space, got {text!r}")
    return delimiter

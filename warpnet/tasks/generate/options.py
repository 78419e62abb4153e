"""The options of `generate`: the caller's, over those in the checkpoint's generation_config.json."""

import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.core.step import Sampling
from warpnet.errors import CheckpointError, InputError, InputTypeError, WarpNetWarning
from warpnet.tasks.arguments import flag

DEFAULT_NEW_TOKENS = 512
_SMALL, _LARGE = 1e-6, 1e6  # dividing logits by either stays within float32
_FILTERS = ("top_k", "top_p", "min_p")
# Each number's kind, least and greatest value, and words for them.
_NUMBERS: dict[str, tuple[type, float, float, str]] = {
    "max_new_tokens": (int, 1, float("inf"), "an integer of at least 1"),
    "temperature": (float, 0, _LARGE, "a number from 0 (greedy) to 1e6"),
    "top_k": (int, 0, float("inf"), "an integer of at least 0 (off)"),
    "top_p": (float, 1e-30, 1, "a number above 0 and at most 1 (off)"),
    "min_p": (float, 0, 1, "a number from 0 (off) to 1"),
    "repetition_penalty": (float, _SMALL, _LARGE, "a number from 1e-6 to 1e6, where 1 is off"),
    "seed": (int, 0, 2**64 - 1, "an integer from 0 to 2**64 - 1"),
}
_NAMES = (*_NUMBERS, "stop", "ignore_eos", "template_variables")
# Settings of transformers' that change its text, with the value at which they do not.
_UNAPPLIED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), []),  # noqa: RUF024
    **dict.fromkeys(
        ("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "penalty_alpha")
    ),
}


class Choices(NamedTuple):
    """Checked options."""

    sampling: Sampling
    seeded: bool
    max_new_tokens: int | None
    stop: tuple[str, ...]
    ignore_eos: bool
    template_variables: Mapping[str, Any]

    def fresh_sampling(self) -> Sampling:
        """For one reply, which has a seed of its own unless the caller gave one."""
        if self.seeded or not self.sampling.temperature:
            return self.sampling
        old = self.sampling
        return Sampling(
            old.temperature, old.top_k, old.top_p, old.min_p, old.penalty, int.from_bytes(os.urandom(8), "big")
        )


class Defaults:
    """What a checkpoint says about generating. As in transformers, config.json stands in for a missing file."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        saved = checkpoint.read_config("generation_config.json") or checkpoint.config
        self.end_ids = _end_ids(saved if "eos_token_id" in saved else checkpoint.config)
        self._vocab_size = vocab_size
        self._samples = saved.flag("do_sample", False)
        self._max_length = saved.integer("max_length") if "max_length" in saved else 0
        try:
            self._values = {key: _number(key, saved.values[key]) for key in _NUMBERS if key in saved and key != "seed"}
            self._stop = _stops("stop_strings", saved.values.get("stop_strings") or ())
        except InputError as error:
            raise CheckpointError(f"{saved.source}: {error}") from None
        if unapplied := [key for key, off in _UNAPPLIED.items() if key in saved and saved.values[key] != off]:
            message = f"{saved.source} sets {', '.join(unapplied)}, which WarpNet does not apply when it generates"
            warnings.warn(message, WarpNetWarning, stacklevel=2)

    def choose(self, options: Mapping[str, Any]) -> Choices:
        """The caller's `options`, where None leaves one to the checkpoint."""
        if unknown := [name for name in options if name not in _NAMES]:
            raise InputTypeError(f"{unknown[0]!r} is not an option of generation; they are {', '.join(_NAMES)}")
        given = {name: value for name, value in options.items() if value is not None}
        values = self._values | {name: _number(name, given[name]) for name in _NUMBERS if name in given}
        samples = self._samples or any(name in given for name in ("temperature", *_FILTERS))
        temperature, penalty = values.get("temperature", 1.0), values.get("repetition_penalty", 1.0)
        if samples and temperature >= _SMALL:
            top_k, top_p, min_p = values.get("top_k", 0), values.get("top_p", 1.0), values.get("min_p", 0.0)
            top_k = top_k if top_k < self._vocab_size else 0
            sampling = Sampling(temperature, top_k, top_p, min_p, penalty, values.get("seed", 0))
        else:
            sampling = Sampling(penalty=penalty)
        variables = given.get("template_variables", {})
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise InputTypeError(f"template_variables must be a dict whose keys are names, got {variables!r:.60}")
        stop = _stops("stop", given["stop"]) if "stop" in given else self._stop
        ignore_eos = flag("ignore_eos", given.get("ignore_eos", False))
        return Choices(sampling, "seed" in given, values.get("max_new_tokens"), stop, ignore_eos, variables)

    def most_tokens(self, choices: Choices, prompt_length: int) -> int:
        """The length, with its prompt, at which a reply ends if the context allows."""
        if choices.max_new_tokens is None and self._max_length > prompt_length:
            return self._max_length
        return prompt_length + (choices.max_new_tokens or DEFAULT_NEW_TOKENS)


def _number(name: str, value: Any) -> Any:
    kind, least, most, words = _NUMBERS[name]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise InputTypeError(f"{name} must be {words}, got {value!r:.60}")
    number: Any = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not least <= number <= most:
        raise InputError(f"{name} must be {words}, got {value}")
    return kind(number)


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
        raise InputTypeError(f"{name} must be a text or a list of texts, got {value!r:.60}")
    if "" in stops:
        raise InputError(f"{name} holds an empty text, which would end every reply at once; leave it out")
    if any("\ud800" <= character <= "\udfff" for stop in stops for character in stop):
        raise InputError(f"{name} holds a lone surrogate, which no reply can contain; remove it")
    return tuple(stops)


def _end_ids(config: Config) -> frozenset[int]:
    value = config.values.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise config.invalid("eos_token_id", "a token id or a list of them")
    return frozenset(ids)

"""The options of `generate`: the caller's, over those in the checkpoint's generation_config.json."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.keys import KeyTable, warn
from warpnet.core.sampling import MOST_TOP_LOGPROBS, Bias, Sampling
from warpnet.errors import CheckpointError, InputError, InputTypeError
from warpnet.tasks.arguments import flag
from warpnet.tasks.generate.biases import SavedBiases, read_logit_bias
from warpnet.tasks.structured.options import STRUCTURE_NAMES, Structure, read_structure

DEFAULT_NEW_TOKENS = 512
_SMALL, _LARGE = 1e-6, 1e6  # dividing logits by either stays within float32
_FILTERS = ("top_k", "top_p", "min_p")
# Each number's kind, least and greatest value, and how an error describes them.
_NUMBERS: dict[str, tuple[type, float, float, str]] = {
    "max_new_tokens": (int, 1, float("inf"), "an integer of at least 1"),
    "min_new_tokens": (int, 0, 1e9, "an integer from 0 to 1e9"),
    "temperature": (float, 0, _LARGE, "a number from 0 (greedy) to 1e6"),
    "top_k": (int, 0, float("inf"), "an integer of at least 0 (off)"),
    "top_p": (float, 1e-30, 1, "a number above 0 and at most 1 (off)"),
    "min_p": (float, 0, 1, "a number from 0 (off) to 1"),
    "repetition_penalty": (float, _SMALL, _LARGE, "a number from 1e-6 to 1e6, where 1 is off"),
    "presence_penalty": (float, -_LARGE, _LARGE, "a number from -1e6 to 1e6, where 0 is off"),
    "frequency_penalty": (float, -_LARGE, _LARGE, "a number from -1e6 to 1e6, where 0 is off"),
    "seed": (int, 0, 2**64 - 1, "an integer from 0 to 2**64 - 1"),
    "logprobs": (int, 0, MOST_TOP_LOGPROBS, f"an integer from 0 to {MOST_TOP_LOGPROBS}, the number of alternatives"),
}
_SAVED_NUMBERS = tuple(name for name in _NUMBERS if name not in ("seed", "logprobs"))
_NAMES = (
    *_NUMBERS,
    "logit_bias",
    "stop",
    "ignore_eos",
    "continue_final_message",
    "template_variables",
    *STRUCTURE_NAMES,
)
# Arguments of transformers' `apply_chat_template` that would change a prompt, and that no template reads.
_NOT_VARIABLES = ("chat_template", "sanitize_control_tokens", "truncation", "max_length", "padding", "tokenizer_kwargs")

# The keys of generation_config.json that change transformers' text but not WarpNet's, which loading warns of.
# Each is off when it is null, false, zero, empty, or the value here.
_UNAPPLIED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "diversity_penalty")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty")),
    **dict.fromkeys(("max_time", "token_healing", "watermarking_config")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
}
GENERATION_KEYS = KeyTable(
    applied=(
        *(*_SAVED_NUMBERS, "seed", "do_sample", "max_length", "min_length", "stop_strings", "eos_token_id"),
        *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    ),
    harmless=(
        *_UNAPPLIED,
        *("transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
        *("early_stopping", "length_penalty", "low_memory"),  # only with beams
        *("renormalize_logits", "remove_invalid_values"),
        # What transformers returns, and how it computes it.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("attn_implementation", "trust_remote_code"),
        # Speculative decoding.
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
        *("target_lookbehind", "assistant_ensemble_weight", "speculation_type", "use_mtp"),
    ),
)
# Many checkpoints turn these off with 0 or -1.
_OFF_AT_ZERO = (*_FILTERS, "repetition_penalty", "max_length", "max_new_tokens", "min_length", "min_new_tokens")


class Choices(NamedTuple):
    """Checked options."""

    sampling: Sampling
    seeded: bool
    max_new_tokens: int | None
    """A server may set 0, to score a prompt alone."""
    min_new_tokens: int | None
    stop: tuple[str, ...]
    ignore_eos: bool
    continue_final_message: bool
    template_variables: Mapping[str, Any]
    structure: Structure
    scores_prompt: bool = False
    """Whether log-probabilities, if they are wanted, begin at the prompt's second token."""

    def fresh_sampling(self, prompt_length: int) -> Sampling:
        """For one reply, which has a seed of its own unless the caller gave one."""
        sampling = self.sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            sampling = replace(sampling, reply_start=prompt_length)
        if sampling.temperature and not self.seeded:
            sampling = replace(sampling, seed=int.from_bytes(os.urandom(8), "big"))
        return sampling

    def for_sample(self, number: int) -> "Choices":
        """For one of several replies to a prompt, which one seed would make all the same."""
        if not (number and self.seeded):
            return self
        return self._replace(sampling=replace(self.sampling, seed=(self.sampling.seed + number) % 2**64))


class Defaults:
    """What a checkpoint says about generating. As in transformers, config.json stands in for a missing file."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        if saved := checkpoint.read_config("generation_config.json"):
            GENERATION_KEYS.check(saved)
        saved = _without_off_values(saved or checkpoint.config)
        holders = saved, checkpoint.config, checkpoint.config.section("text_config")
        self.end_ids = _end_ids(next((config for config in holders if "eos_token_id" in config), saved))
        self._vocab_size = vocab_size
        self._samples = saved.flag("do_sample", False)
        self._max_length = saved.integer("max_length") if "max_length" in saved else 0
        self._min_length = saved.integer("min_length") if "min_length" in saved else 0
        self._biases = SavedBiases.read(saved, vocab_size, self.end_ids)
        try:
            self._values = {key: _number(key, saved.values[key]) for key in _SAVED_NUMBERS if key in saved}
            self._stop = _stops("stop_strings", saved.values.get("stop_strings") or ())
        except InputError as error:
            raise CheckpointError(f"{saved.source}: {error}") from None
        unapplied = [key for key in _UNAPPLIED if key in saved]
        unapplied += [f"sequences of several tokens in {key}" for key in self._biases.unapplied]
        if unapplied:
            warn(f"{saved.source} sets {', '.join(unapplied)}, which WarpNet does not apply when it generates")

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
        variables = _template_variables(given.get("template_variables", {}))
        among_variables = variables.pop("continue_final_message", None) or False  # where transformers' users put it
        continues = flag("continue_final_message", given.get("continue_final_message", among_variables))
        if continues and variables.get("add_generation_prompt"):
            raise InputError(
                "continue_final_message leaves the last message open, so add_generation_prompt must be off"
            )
        structure = read_structure(given | {"continue_final_message": continues})
        sampling = replace(
            sampling,
            presence_penalty=values.get("presence_penalty", 0.0),
            frequency_penalty=values.get("frequency_penalty", 0.0),
            biases=self._with_saved_biases(read_logit_bias(given.get("logit_bias", {}), self._vocab_size)),
            top_logprobs=values.get("logprobs"),
            masked=structure.is_constrained,
        )
        if "tools" in given and variables.get("tools") is not None:
            raise InputError("tools are given both as an option and in template_variables; give them once")
        stop = _stops("stop", given["stop"]) if "stop" in given else self._stop if structure.allows_free_text else ()
        ignore_eos = flag("ignore_eos", given.get("ignore_eos", False))
        most, least = values.get("max_new_tokens"), values.get("min_new_tokens")
        if "min_new_tokens" in given and values["min_new_tokens"] > (most or math.inf):
            if "max_new_tokens" in given:
                raise InputError(f"a reply cannot have at least {least:,} tokens and at most {most:,}; change one")
            most = least
        return Choices(sampling, "seed" in given, most, least, stop, ignore_eos, continues, variables, structure)

    def most_tokens(self, choices: Choices, prompt_length: int) -> int:
        """The length, with its prompt, at which a reply ends if the context allows."""
        if choices.max_new_tokens is not None:
            return prompt_length + choices.max_new_tokens
        usual = self._max_length if self._max_length > prompt_length else prompt_length + DEFAULT_NEW_TOKENS
        return max(usual, prompt_length + (choices.min_new_tokens or 0))

    def least_new_tokens(self, choices: Choices, prompt_length: int) -> int:
        """How many tokens a reply has before it may end. A constrained one ends where its grammar says."""
        if choices.structure.is_constrained:
            return 0
        return max(self._min_length - prompt_length, 0) if choices.min_new_tokens is None else choices.min_new_tokens

    def bans(self, choices: Choices, prompt_length: int, end_ids: frozenset[int]) -> dict[int, int]:
        """The tokens that a reply may not begin with, each with the length of the sequence at which its ban ends."""
        if choices.structure.is_constrained:
            return {}
        bans = dict.fromkeys(self._biases.banned_at_first, prompt_length + 1)
        if least := self.least_new_tokens(choices, prompt_length):
            bans |= {token: prompt_length + least for token in end_ids if 0 <= token < self._vocab_size}
        return bans

    def _with_saved_biases(self, given: Mapping[int, float]) -> tuple[Bias, ...]:
        saved = self._biases.always
        sums = {token: saved.get(token, 0.0) + given.get(token, 0.0) for token in (*saved, *given)}
        return tuple(Bias(token, value) for token, value in sums.items() if value)


def _without_off_values(saved: Config) -> Config:
    def is_off(key: str, value: Any) -> bool:
        if key in _UNAPPLIED:
            return value == _UNAPPLIED[key] or (not value and not key.endswith("_id"))  # 0 is a token id
        return key in _OFF_AT_ZERO and type(value) in (int, float) and value <= 0

    return Config({key: value for key, value in saved.values.items() if not is_off(key, value)}, saved.source)


def _template_variables(variables: Any) -> dict[str, Any]:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InputTypeError(f"template_variables must be a dict whose keys are names, got {variables!r:.60}")
    for name in (*_NOT_VARIABLES, "messages"):
        if variables.get(name):
            raise InputError(f"template_variables holds {name!r}, which WarpNet does not apply; leave it out")
    for name in ("tools", "documents"):
        items = variables.get(name) or []
        if not isinstance(items, list | tuple) or any(map(callable, items)):
            raise InputTypeError(f"{name} must be a list of dicts, such as JSON schemas, got {items!r:.60}")
    return dict(variables)


def _number(name: str, value: Any) -> Any:
    kind, least, most, expected = _NUMBERS[name]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise InputTypeError(f"{name} must be {expected}, got {value!r:.60}")
    number: Any = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not least <= number <= most:
        raise InputError(f"{name} must be {expected}, got {value}")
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

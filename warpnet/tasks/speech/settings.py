"""What a speech checkpoint's files say of its special tokens and its spectrogram, and the options of one call."""

import numbers
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.keys import KeyTable, warn
from warpnet.core.ops.speech import ALWAYS, AT_START, FRAME_SAMPLES, HOP_SAMPLES, SAMPLE_RATE, Marks
from warpnet.errors import CheckpointError, InputError, InputTypeError
from warpnet.models.settings import require_values
from warpnet.models.speech import SpeechNetwork
from warpnet.tasks.arguments import count, flag
from warpnet.tasks.layout import optional_config
from warpnet.tasks.speech import languages
from warpnet.tasks.text.tokenizer import Tokenizer

_ANY = 1 << 30  # above every timestamp
_TASKS = ("transcribe", "translate")
# The keys of generation_config.json that would change transformers' text, each with the value that turns it off.
_UNAPPLIED = {
    **dict.fromkeys(("num_beams", "repetition_penalty"), 1),
    **dict.fromkeys(("do_sample", "no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids"), 0),
    **dict.fromkeys(("condition_on_prev_tokens", "compression_ratio_threshold", "logprob_threshold"), 0),
    **dict.fromkeys(("no_speech_threshold", "sequence_bias"), 0),
}
_GENERATION_KEYS = KeyTable(
    applied=(
        *("decoder_start_token_id", "eos_token_id", "no_timestamps_token_id", "prev_sot_token_id", "lang_to_id"),
        *("task_to_id", "is_multilingual", "language", "task", "forced_decoder_ids", "max_initial_timestamp_index"),
        *("suppress_tokens", "begin_suppress_tokens", "max_length", "max_new_tokens", "return_timestamps"),
    ),
    harmless=(
        *_UNAPPLIED,
        *("transformers_version", "bos_token_id", "pad_token_id", "alignment_heads", "use_cache", "use_scan"),
        *("output_attentions", "output_hidden_states", "cache_implementation", "return_dict_in_generate"),
    ),
)


class Options(NamedTuple):
    """The checked options of one call."""

    language: str | None
    translate: bool
    timestamps: bool
    context: list[int]
    """What goes before the start of each window's prompt."""
    temperature: float | None
    max_new_tokens: int
    sequential: bool | None


class Settings:
    """Old fine-tuned checkpoints lack parts of generation_config.json, so the tokenizer is asked for those tokens."""

    def __init__(self, checkpoint: Checkpoint, network: SpeechNetwork, tokenizer: Tokenizer) -> None:
        _check_spectrogram(checkpoint, network)
        saved = checkpoint.read_config("generation_config.json")
        if saved:
            _GENERATION_KEYS.check(saved)
        self._saved = saved = saved or checkpoint.config
        self._tokenizer, self._vocab_size, self.max_tokens = tokenizer, network.vocab_size, network.max_tokens
        if unapplied := [key for key, off in _UNAPPLIED.items() if (saved.values.get(key) or off) != off]:
            warn(f"{saved.source} sets {', '.join(unapplied)}, which WarpNet does not apply to speech")

        self.start = self._token(saved, "decoder_start_token_id", "<|startoftranscript|>")
        no_timestamps = self._token(saved, "no_timestamps_token_id", "<|notimestamps|>")
        latest_start = no_timestamps + 1 + saved.integer("max_initial_timestamp_index", _ANY, minimum=0, maximum=_ANY)
        self.marks = Marks(self._token(saved, "eos_token_id", "<|endoftext|>"), no_timestamps, latest_start)
        if self.marks.end >= no_timestamps:
            raise saved.invalid("eos_token_id", "below the token <|notimestamps|>")
        self.suppressed = np.zeros(self._vocab_size, np.uint8)
        self.suppressed[self._ids("suppress_tokens")] |= ALWAYS
        self.suppressed[self._ids("begin_suppress_tokens")] |= AT_START

        self.languages = self._read_languages()
        """The token of each language's code. A model that knows only English has none."""
        tasks = saved.section("task_to_id")
        self._tasks = [self._token(tasks, task, f"<|{task}|>") for task in _TASKS] if self.languages else []
        self._language = self._saved_language(checkpoint.config)
        self._timestamps = saved.flag("return_timestamps", False)
        self._new_tokens = saved.integer("max_new_tokens", saved.integer("max_length", self.max_tokens))

    def choose(
        self,
        language: object = None,
        translate: object = False,
        timestamps: object = False,
        prompt: object = None,
        temperature: object = None,
        max_new_tokens: object = None,
        sequential: object = None,
    ) -> Options:
        """The caller's options, over the checkpoint's."""
        if flag("translate", translate) and not self.languages:
            raise InputError("this model knows only English, so it cannot translate; load a multilingual one")
        if temperature is not None and not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) <= 1):
            raise InputError(f"temperature must be a number from 0 (greedy) to 1, got {temperature!r:.60}")
        return Options(
            self._language if language is None else self._known(language),
            bool(translate),
            flag("timestamps", timestamps) or self._timestamps,
            self._context(prompt),
            None if temperature is None else round(float(temperature), 6),
            self._new_tokens if max_new_tokens is None else count("max_new_tokens", max_new_tokens),
            None if sequential is None else flag("sequential", sequential),
        )

    def prompt(self, options: Options, language: str, *, timed: bool) -> list[int]:
        """The tokens that a window's reply follows."""
        task = [self.languages[language], self._tasks[options.translate]] if self.languages else []
        return [*options.context, self.start, *task, *([] if timed else [self.marks.no_timestamps])]

    def _known(self, language: object) -> str:
        if not isinstance(language, str):
            raise InputTypeError(f"language must be a code such as 'en', or None to detect it; got {language!r:.60}")
        known = sorted(self.languages) or ["en"]
        if (code := languages.code_of(language)) not in known:
            raise InputError(f"the model does not know the language {language!r:.60}; it knows {', '.join(known)}")
        return code

    def _context(self, prompt: object) -> list[int]:
        if prompt is not None and not isinstance(prompt, str):
            raise InputTypeError(f"prompt must be a str, got {type(prompt).__name__}")
        if not (prompt and (text := prompt.strip())):
            return []
        most = self.max_tokens // 2 - 1
        if self._tokenizer.count(f" {text}", most + 1, special_tokens=False) > most:
            raise InputError(f"prompt has over {most} tokens, which is the most that the model takes; shorten it")
        ids = self._tokenizer.ids(f" {text}", special_tokens=False)
        if max(ids) >= self.marks.end:
            raise InputError(f"prompt must be plain text, but has the token {self._tokenizer.token(max(ids))}")
        return [self._token(self._saved, "prev_sot_token_id", "<|startofprev|>"), *ids]

    def _read_languages(self) -> dict[str, int]:
        saved, listed = self._saved, self._saved.section("lang_to_id")
        if not saved.flag("is_multilingual", bool(listed.values) or self._vocab_size >= 51865):
            return {}
        spelled = listed.values or [name for code in languages.NAMES if self._tokenizer.token_id(name := f"<|{code}|>")]
        return {languages.code_of(name): self._token(listed, name, name) for name in spelled}

    def _saved_language(self, config: Config) -> str | None:
        """The language that a checkpoint was tuned for, if it says."""
        if not self.languages:
            return "en"
        saved, forced = self._saved, {}
        if "language" not in saved and "task" not in saved:
            source = saved if "forced_decoder_ids" in saved else config
            try:
                forced = dict(source.values.get("forced_decoder_ids") or ())
            except (TypeError, ValueError):
                raise source.invalid("forced_decoder_ids", "a list of pairs of a place and a token") from None
        if saved.choice("task", _TASKS, _TASKS[forced.get(2) == self._tasks[1]]) == "translate":
            warn(f"{saved.source} asks for translation, which WarpNet does only when it is passed translate=True")
        if "language" not in saved:
            return next((code for code, token in self.languages.items() if token == forced.get(1)), None)
        if (code := languages.code_of(saved.text("language"))) not in self.languages:
            raise saved.invalid("language", "one of the model's languages")
        return code

    def _token(self, config: Config, key: str, spelling: str) -> int:
        if isinstance(listed := config.values.get(key), list) and len(listed) == 1:
            config = Config({key: listed[0]}, config.source)
        known = self._tokenizer.token_id(spelling)
        if key not in config and known is None:
            raise CheckpointError(f"{config.source} lacks {key!r}, and the tokenizer has no token {spelling}")
        return config.integer(key, known, minimum=0, maximum=self._vocab_size - 1)

    def _ids(self, key: str) -> list[int]:
        ids = self._saved.values.get(key) or []
        if not isinstance(ids, list) or not all(type(token) is int for token in ids):
            raise self._saved.invalid(key, "a list of token ids")
        return [token for token in ids if 0 <= token < self._vocab_size]  # transformers passes over the others too


def _check_spectrogram(checkpoint: Checkpoint, network: SpeechNetwork) -> None:
    """The network's own sizes fix the spectrogram, so a file that describes another is refused."""
    nested = optional_config(checkpoint, "processor_config.json").section("feature_extractor")
    values = {
        "sampling_rate": SAMPLE_RATE,
        "n_fft": FRAME_SAMPLES,
        "hop_length": HOP_SAMPLES,
        "feature_size": network.encoder.filters.shape[1],
        "chunk_length": network.encoder.window_samples / SAMPLE_RATE,
        "dither": 0,
        "padding_value": 0,
        "padding_side": "right",
    }
    require_values(nested if nested.values else optional_config(checkpoint, "preprocessor_config.json"), values)

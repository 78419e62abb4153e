"""The tokens that are matched in a text before the vocabulary, gathered from a folder's files as transformers does.

tokenizer_config.json's `added_tokens_decoder` replaces two older files, special_tokens_map.json and added_tokens.json.
"""

from typing import Any

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.keys import KeyTable, warn
from warpnet.tasks.layout import optional_config
from warpnet.tasks.text.tokenizer_classes import Json, TokenizerClass

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
LIST_KEYS = ("extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens")


class AddedTokens:
    """A folder's added tokens, each as an entry of tokenizer.json's `added_tokens`."""

    def __init__(self, checkpoint: Checkpoint, settings: Config, defaults: dict[str, Any]) -> None:
        self.named: dict[str, Json] = {}
        """The special tokens that have a name, such as `bos_token`, by which a chat template knows them."""
        self.listed: dict[int, Json] = {}
        """The tokens to which a file other than tokenizer.json gives an id."""
        self._unnamed: list[Json] = []
        self._source = settings.source
        self._has_decoder = "added_tokens_decoder" in settings
        self._read_special(Config(defaults, settings.source))
        self._read_special(settings)
        if self._has_decoder:
            section = settings.section("added_tokens_decoder")
            if not all(key.isdecimal() for key in section.values):
                raise settings.invalid("added_tokens_decoder", "an object whose keys are token ids")
            self.listed = {int(key): _entry(section.section(key)) for key in section.values}
        else:
            special = {entry["content"] for entry in self._unnamed}
            tokens_map = optional_config(checkpoint, "special_tokens_map.json")
            # transformers takes its other keys as options of the tokenizer.
            KeyTable([*LIST_KEYS, *(key for key in tokens_map.values if key.endswith("_token"))]).check(tokens_map)
            self._read_special(tokens_map)
            special |= {entry["content"] for name, entry in self.named.items() if name in ROLES}
            older = optional_config(checkpoint, "added_tokens.json")
            for text in older.values:
                self.listed[older.integer(text, minimum=0)] = _plain_entry(text, special=text in special)

    def merged(self, stored: list[Json], kind: TokenizerClass) -> list[Json]:
        """tokenizer.json's `stored` entries with all the others. The library gives new ones their ids in this order."""
        rebuilt = kind.components is not None
        stored_by_id = {entry["id"]: {key: value for key, value in entry.items() if key != "id"} for entry in stored}
        by_id = self.listed | stored_by_id
        if self._has_decoder:
            by_id = self.listed if rebuilt else stored_by_id | self.listed
        entries = {} if rebuilt else {entry["content"]: entry for entry in stored_by_id.values()}
        special = {entry["content"] for entry in self.named.values()}
        special |= {text for text, entry in entries.items() if entry.get("special")}
        for _, entry in sorted(by_id.items()):
            entries[entry["content"]] = entry | {"special": entry.get("special") or entry["content"] in special}
        in_order = sorted(self.named, key=lambda name: ROLES.index(name) if name in ROLES else len(ROLES))
        for entry in [*(self.named[name] for name in in_order), *self._unnamed]:
            text = entry["content"]
            if kind.resets_special_tokens:
                entries[text] = _plain_entry(text, special=True)
            entries.setdefault(text, entry)
        known = {*entries, *kind.unused_tokens}
        if lost := [entry["content"] for entry in stored if entry["content"] not in known]:
            warn(
                f"'added_tokens_decoder' in {self._source} lacks {lost!r:.200}, which tokenizer.json has, so as in "
                "transformers they are read as ordinary text; remove that key if they should be kept whole"
            )
        return [{"id": place, **entry} for place, entry in enumerate(entries.values())]

    def _read_special(self, source: Config) -> None:
        """Take a file's special tokens, over those of the files before it. A null removes one."""
        has_list = bool(self._unnamed)
        for key, value in sorted(source.values.items(), key=lambda item: item[0] in LIST_KEYS):
            if key == "additional_special_tokens" and has_list:
                continue
            if key in LIST_KEYS and isinstance(value, list):
                self._unnamed += [_special_entry(source, key, item) for item in value]
            elif key in LIST_KEYS:
                section = source.section(key)
                self.named |= {name: _special_entry(section, name, item) for name, item in section.values.items()}
            elif value is None:
                self.named.pop(key, None)
            elif key in ROLES or (key.endswith("_token") and isinstance(value, str | dict)):
                self.named[key] = _special_entry(source, key, value)


def _plain_entry(text: str, *, special: bool) -> Json:
    return _entry(Config({"content": text, "special": special}, ""))


def _special_entry(source: Config, key: str, value: object) -> Json:
    if isinstance(value, str):
        return _plain_entry(value, special=True)
    if not isinstance(value, dict):
        raise source.invalid(key, "a token's text, or an object with its 'content'")
    return _entry(Config(value | {"special": True}, source.source, f"{key}."))


def _entry(token: Config) -> Json:
    special = token.flag("special", False)
    flags = {flag: token.flag(flag, False) for flag in ("single_word", "lstrip", "rstrip")}
    normalized = token.flag("normalized", not special)
    return {"content": token.text("content"), **flags, "normalized": normalized, "special": special}

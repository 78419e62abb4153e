"""A tokenizer's description in the form of tokenizer.json, read from that file or made from older vocabulary files."""

import json
import re
from typing import NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.vocabularies import check_token_ids, read_merges, read_word_pieces
from warpnet.errors import CheckpointError
from warpnet.tasks.text.tokenizer_classes import Json, byte_level_step, steps

_COMPONENTS = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder")
_VOCAB_KEY = re.compile(r'(?<!\\)"vocab"\s*:')
# The tokens of a text A, and those that follow for a pair's second text B. A token's type is 0 unless it is given.
_TEMPLATES = {
    "bert": ("cls A sep", "B:1 sep:1"),
    "roberta": ("cls A sep", "sep B sep"),
    "xlm-roberta": ("bos A eos", "eos B eos"),
    "none": ("A", "B:1"),
    "bos": ("bos A", "bos:1 B:1"),
    "eos": ("A eos", "B:1 eos:1"),
    "bos eos": ("bos A eos", "bos:1 B:1 eos:1"),
}


class Description(NamedTuple):
    """A tokenizer.json. Parsing its vocabulary would slow the start, so that stays text where it comes last."""

    fields: Json
    unparsed: str = ""
    """The rest of the file from the value of the model's "vocab" on, if `fields` lacks that."""

    @property
    def vocabulary(self) -> str:
        """Its kind, as `TokenizerClass` names them. The oldest files do not state their model's type."""
        model = self.fields["model"]
        implied = "Unigram" if "unk_id" in model else "WordPiece" if "max_input_chars_per_word" in model else "BPE"
        kind: str = model.get("type", implied)
        byte_level = any(step.get("type") == "ByteLevel" for step in steps(self.fields["pre_tokenizer"]))
        return f"byte-level {kind}" if byte_level else kind

    def updated(self, changes: Json) -> "Description":
        """With these entries in place of its own, except that those of "model" are added."""
        model = self.fields["model"] | changes.get("model", {})
        others = {key: value for key, value in (self.fields | changes).items() if key != "model"}
        return self._replace(fields=others | {"model": model})

    def to_json(self) -> str:
        """The text for the `tokenizers` library."""
        text = json.dumps(self.fields)
        return f'{text.removesuffix("}}")}, "vocab":{self.unparsed}' if self.unparsed else text


def from_text(checkpoint: Checkpoint, text: str) -> Description:
    """The description in the text of a tokenizer.json."""
    check_token_ids(text, checkpoint.path("tokenizer.json"))
    if found := _VOCAB_KEY.search(text):
        try:
            fields = json.loads(text[: found.end()] + "null}}")
        except ValueError:
            fields = {}
        # The library writes every setting before the vocabulary. In another order, the whole file is parsed.
        if fields.keys() >= {*_COMPONENTS, "model"} and fields["model"].keys() & {"unk_token", "unk_id"}:
            del fields["model"]["vocab"]
            return Description(fields, text[found.end() :])
    return Description(_blank() | json.loads(text))


def from_word_pieces(checkpoint: Checkpoint) -> tuple[Description, int]:
    """The description of a vocab.txt, and its number of lines."""
    pieces = read_word_pieces(checkpoint)
    vocab = {token: index for index, token in enumerate(pieces)}
    return Description(_blank() | {"model": {"type": "WordPiece", "vocab": vocab}}), len(pieces)


def from_merges(checkpoint: Checkpoint) -> Description:
    """The description of a vocab.json with its merges.txt."""
    vocab = Config.read(checkpoint.path("vocab.json")).values
    if not all(type(index) is int for index in vocab.values()):
        raise CheckpointError(f"{checkpoint.path('vocab.json')} must map each token to its id; download it again")
    model = {"type": "BPE", "vocab": vocab, "merges": read_merges(checkpoint, vocab)}
    description = Description(_blank() | {"pre_tokenizer": byte_level_step(), "model": model})
    check_token_ids(description.to_json(), checkpoint.path("vocab.json"))
    return description


def _blank() -> Json:
    return {"version": "1.0", **dict.fromkeys(_COMPONENTS), "added_tokens": []}


def post_processor(template: str, tokens: dict[str, tuple[str, int]]) -> Json:
    """The post-processor that `TokenizerClass.template` names. `tokens` has the text and id of each special token."""
    if template == "roberta":
        ends = {"cls": tokens["cls_token"], "sep": tokens["sep_token"]}
        return {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": False}

    def items(words: str) -> list[Json]:
        found = []
        for word in words.split():
            name, _, type_id = word.partition(":")
            kind, name = ("Sequence", name) if name in "AB" else ("SpecialToken", tokens[f"{name}_token"][0])
            found.append({kind: {"id": name, "type_id": int(type_id or 0)}})
        return found

    single, second = _TEMPLATES[template]
    special = {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in tokens.values()}
    return {
        "type": "TemplateProcessing",
        "single": items(single),
        "pair": items(f"{single} {second}"),
        "special_tokens": special,
    }


def template_roles(template: str) -> set[str]:
    """The special tokens that a template uses, such as `cls_token`."""
    names = {word.partition(":")[0] for word in " ".join(_TEMPLATES[template]).split()}
    return {f"{name}_token" for name in names - {"A", "B"}}

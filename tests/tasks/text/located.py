"""Tokenizers of each kind, and texts in which their tokens are hard to place."""

from tests.tasks.text.descriptions import byte_level, old_llama, recipe, unigram, word_pieces

TEXTS = [
    "the Cat sat.",
    "  the\tthe \n the  ",
    "cats catx ca\u00adts c\u200bat \x00a",
    "Écat İ ß É é 猫犬 🎉🎉 🎉,a x🎉.",
    "[UNK] 🎉[MASK]a <unk>🎉<mask> a<s>",
    "a" * 120 + " a\u00a0b\u3000c",
    "##s # #at",
]
FOLDERS = {
    "uncased": recipe("bert", word_pieces()),
    "cased": recipe("bert", word_pieces(), do_lower_case=False),
    "byte level": recipe("roberta", byte_level()),
    "prefix space": recipe("roberta", byte_level(), add_prefix_space=True),
    "unigram": recipe("xlm-roberta", unigram()),
    "composing": recipe("modernbert", byte_level(normalizer={"type": "NFC"})),
    "compatibility forms": recipe("modernbert", unigram(normalizer={"type": "NFKC"})),
    "byte fallback": recipe("modernbert", old_llama()),
}

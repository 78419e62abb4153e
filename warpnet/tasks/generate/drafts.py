"""Loads what `speculate` names, and checks that it suits the model."""

from warpnet.checkpoint import Checkpoint
from warpnet.core.backend import Backend
from warpnet.engine import Speculation
from warpnet.errors import UnsupportedError
from warpnet.models import DecoderNetwork
from warpnet.models.registry import check_supported
from warpnet.tasks.layout import optional_config
from warpnet.tasks.loading import adapted, load_network
from warpnet.tasks.recipe import NGRAM, Recipe
from warpnet.tasks.text.tokenizer import Tokenizer
from warpnet.tasks.text.vocabulary import load_tokenizer

_SAMPLE = "A draft model must split this text, with its 1,234 naïve words, just as the model does."


def load_speculation(
    recipe: Recipe, network: DecoderNetwork, tokenizer: Tokenizer | None, backend: Backend, most_bytes: int | None
) -> Speculation | None:
    """A draft model is loaded in the model's dtype, within `most_bytes`."""
    if recipe.speculate is None:
        return None
    if recipe.speculate == NGRAM:
        return Speculation(None, recipe.draft_tokens)
    checkpoint = adapted(Checkpoint.open(recipe.speculate, None, vet=check_supported))
    draft = load_network(checkpoint, backend, network.states[0].dtype, most_bytes=most_bytes).network
    name = f"the draft model {recipe.speculate}"
    if not (isinstance(draft, DecoderNetwork) and draft.lm_head):
        raise UnsupportedError(f"{name} has no language-model head; name a small decoder, or use speculate='ngram'")
    cure = "name a model with the same tokenizer, or use speculate='ngram'"
    if draft.vocab_size != network.vocab_size:
        raise UnsupportedError(f"{name} has {draft.vocab_size:,} tokens, and the model {network.vocab_size:,}; {cure}")
    own = load_tokenizer(checkpoint, optional_config(checkpoint, "tokenizer_config.json"), lowercase=False)
    if tokenizer and own and own.ids(_SAMPLE, special_tokens=False) != tokenizer.ids(_SAMPLE, special_tokens=False):
        raise UnsupportedError(f"{name} gives texts other token ids than the model does; {cure}")
    return Speculation(draft, recipe.draft_tokens)

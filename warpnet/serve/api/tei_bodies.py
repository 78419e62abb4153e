"""The bodies of the routes that follow Hugging Face's text-embeddings-inference (TEI)."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from warpnet.serve.api.encoder_bodies import Dimensions, PromptName
from warpnet.serve.api.inputs import WITHIN_MAX_INPUTS, Inputs, Query
from warpnet.serve.http.schema import Count, Flag, Items, MustBe, OptionalText, Schema


def _check_direction(direction: str, info: ValidationInfo) -> str:
    assert info.context
    tokenizer = info.context.served.instance.tokenizer
    side = "left" if tokenizer and tokenizer.options.cut_left else "right"
    if direction.lower() != side:
        raise MustBe(f"{side}, the side on which this model's tokenizer cuts")
    return direction


_Direction = Annotated[
    Literal["left", "right", "Left", "Right"] | None,
    Field(description="left or right"),
    AfterValidator(_check_direction),
]
_Text = Annotated[str, Field(min_length=1)]
_TextOrPair = Annotated[list[_Text], Field(min_length=1, max_length=2, fail_fast=True)]


class TeiEmbedRequest(Schema):
    """Texts or token ids to embed."""

    no_op_values = {"encoding_format": ["float"]}

    model: OptionalText = None
    inputs: Inputs
    normalize: Flag = True
    prompt_name: PromptName = None
    dimensions: Dimensions = None
    truncate: Flag = False
    truncation_direction: _Direction = None


class TeiTokensRequest(Schema):
    """Texts or token ids, to embed token by token or as sparse vectors."""

    model: OptionalText = None
    inputs: Inputs
    prompt_name: PromptName = None
    truncate: Flag = False
    truncation_direction: _Direction = None


class TeiRerankRequest(Schema):
    """Texts to put in order of their relevance to a query."""

    model: OptionalText = None
    query: Query
    texts: Annotated[
        list[str],
        Field(min_length=1, fail_fast=True, description="a list of strings"),
        Items("text", "a string"),
        WITHIN_MAX_INPUTS,
    ]
    raw_scores: Flag = False
    return_text: Flag = False
    truncate: Flag = False
    truncation_direction: _Direction = None


class ClassificationParameters(Schema):
    """The options that huggingface_hub's `text_classification` sends."""

    top_k: Count = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = Field(
        None, description="one of sigmoid, softmax, none"
    )


class TeiPredictRequest(Schema):
    """What to label. As in TEI, a list of two strings is one pair, and a batch is a list of lists."""

    model: OptionalText = None
    inputs: Annotated[
        _Text | _TextOrPair | Annotated[list[_TextOrPair], Field(min_length=1, fail_fast=True)],
        Field(description="a text, a pair [text, text], or a batch such as [[text], [text, text]]"),
        WITHIN_MAX_INPUTS,
    ]
    raw_scores: Flag = False
    parameters: ClassificationParameters | None = Field(None, description="an object")
    truncate: Flag = False
    truncation_direction: _Direction = None

    @property
    def is_batch(self) -> bool:
        """Whether `inputs` is a list of inputs, and not one."""
        return isinstance(self.inputs[0], list)

    def texts_and_pairs(self) -> list[Any]:
        """Each input as a text or a tuple of two."""
        if isinstance(self.inputs, str):
            return [self.inputs]
        batch = self.inputs if self.is_batch else [self.inputs]
        return [item[0] if len(item) == 1 else tuple(item) for item in batch]

"""The bodies of `/v1/embeddings`, `/v1/rerank` and `/classify`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from warpnet.serve.api.inputs import WITHIN_MAX_INPUTS, Inputs, InputsOrPairs, Query
from warpnet.serve.http.schema import Count, Flag, Items, OptionalText, Schema, Tag, count_up_to, one_of

Dimensions = Annotated[
    int | None,
    Field(description="an integer from 1 to the model's width"),
    count_up_to(lambda call: call.served.instance.width),
]
PromptName = Annotated[
    str | None,
    Field(description="the name of one of the model's prompts"),
    one_of(lambda call: list(call.served.instance.model.prompts)),
]


@with_config(ConfigDict(extra="ignore"))
class Document(TypedDict):
    """A document as an object. Its other keys are the caller's own, and are not read."""

    text: str


class EmbeddingsRequest(Schema):
    """Texts, token ids or images to embed."""

    model: OptionalText = None
    input: Inputs
    encoding_format: Literal["float", "base64"] = Field("float", description="one of float, base64")
    dimensions: Dimensions = None
    truncate: Flag = True
    user: Tag = None
    prompt_name: PromptName = None


class RerankRequest(Schema):
    """Documents to put in order of their relevance to a query."""

    no_op_values = {"max_chunks_per_doc": [1], "priority": [0], "rank_fields": [["text"]]}

    model: OptionalText = None
    query: Query
    documents: Annotated[
        list[str | Document],
        Field(min_length=1, fail_fast=True, description="a list of strings"),
        Items("document", 'a string or {"text": ...}'),
        WITHIN_MAX_INPUTS,
    ]
    top_n: Count = None
    return_documents: Flag = False
    max_tokens_per_doc: Count = None
    truncate: Flag = True

    def texts(self) -> list[str]:
        """Each document's text."""
        return [document if isinstance(document, str) else document["text"] for document in self.documents]


class ClassifyRequest(Schema):
    """Texts, pairs of texts, token ids or images to label."""

    model: OptionalText = None
    input: InputsOrPairs
    top_k: Count = None
    truncate: Flag = True

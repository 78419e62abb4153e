"""The bodies of the dashboard's controls."""

from typing import Annotated

from pydantic import Field

from warpnet.serve.http.schema import Flag, Schema, Text, count_up_to, one_of
from warpnet.tasks import Model


def _longest_input(model: Model) -> int:
    from warpnet.profiler.trial import longest_input

    return longest_input(model)


class NamedModel(Schema):
    """A served model."""

    model: Text


class MoveRequest(Schema):
    """Where to move a model. It is read with the list of devices as its context."""

    model: Text
    device: Annotated[str, one_of(lambda devices: devices), Field("", validate_default=True)]


class ProfileRequest(Schema):
    """The size of the made-up inputs to profile a model on. It is read with that model as its context."""

    model: Text
    batch: int = Field(1, ge=1, le=64, description="an integer from 1 to 64")
    length: Annotated[int | None, count_up_to(_longest_input)] = None


class LogTextRequest(Schema):
    """Whether the request log keeps users' text."""

    enabled: Flag = False

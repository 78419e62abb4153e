"""What every request shares."""

from collections.abc import Mapping
from typing import NamedTuple

from warpnet.serve.errors import ApiError, shown
from warpnet.serve.metrics import Metrics
from warpnet.serve.runtime.served import ServedModel
from warpnet.serve.settings import Settings


class AppState(NamedTuple):
    """The server's settings, its models by name, and its metrics."""

    settings: Settings
    models: Mapping[str, ServedModel]
    metrics: Metrics

    def find(self, name: str) -> ServedModel:
        """The model that is served as `name`. A name is never read as a path or looked up on the hub."""
        if name not in self.models:
            message = f"there is no model {shown(name)} here; choose from {', '.join(self.models)}"
            raise ApiError(404, "model_not_found", message, "model")
        return self.models[name]

"""The models that a server offers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gorgon.engine import Engine


@dataclass(frozen=True)
class LoadedModel:
    name: str  # as clients know it
    engine: Engine


class Models:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    @asynccontextmanager
    async def use(self, name: object) -> AsyncIterator[LoadedModel]:
        """Holds the model that a request's `model` field names, for as long as the request runs."""
        yield self._model

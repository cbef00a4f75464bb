"""The routes of embeddings and reranking."""

from starlette.routing import Route

from gorgon.protocol.embeddings import EmbeddingExchange, RerankExchange
from gorgon.server.dialects import Dialect
from gorgon.server.generation import GenerationRoute
from gorgon.server.model_route import Services


def routes(services: Services) -> list[Route]:
    dialect = Dialect()
    return [
        Route("/embeddings", GenerationRoute(services, dialect, EmbeddingExchange, "embed"), methods=["POST"]),
        Route("/rerank", GenerationRoute(services, dialect, RerankExchange, "rerank"), methods=["POST"]),
    ]

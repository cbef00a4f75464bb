"""The routes that llama-server has beside OpenAI's."""

from starlette.routing import Route

from gorgon.protocol.llama_cpp.infill import InfillExchange
from gorgon.protocol.llama_cpp.text import apply_template, detokenize, tokenize
from gorgon.server.dialects import Dialect
from gorgon.server.generation import GenerationRoute
from gorgon.server.model_route import QueryRoute, Services

_QUERIES = {"/tokenize": tokenize, "/detokenize": detokenize, "/apply-template": apply_template}


class _LlamaCppDialect(Dialect):
    end_of_stream = b""


def routes(services: Services) -> list[Route]:
    dialect = _LlamaCppDialect()
    return [
        Route("/infill", GenerationRoute(services, dialect, InfillExchange), methods=["POST"]),
        *(Route(path, QueryRoute(services, dialect, query), methods=["POST"]) for path, query in _QUERIES.items()),
    ]

"""The routes of Chat Completions and Completions."""

from starlette.routing import Route

from gorgon.protocol.openai.chat import ChatCompletionExchange
from gorgon.protocol.openai.completion import CompletionExchange
from gorgon.server.dialects import Dialect
from gorgon.server.generation import GenerationRoute
from gorgon.server.model_route import Services


def routes(services: Services) -> list[Route]:
    dialect = Dialect()
    return [
        Route("/chat/completions", GenerationRoute(services, dialect, ChatCompletionExchange), methods=["POST"]),
        Route("/completions", GenerationRoute(services, dialect, CompletionExchange), methods=["POST"]),
    ]

"""Each protocol's routes."""

from starlette.routing import Route

from gorgon.server.apis import anthropic, embeddings, llama_cpp, openai, responses
from gorgon.server.model_route import Services


def api_routes(services: Services) -> list[Route]:
    """Every path is served with and without /v1, since clients disagree on what a base URL holds."""
    return [
        Route(prefix + route.path, route.endpoint, methods=list(route.methods or ()))
        for api in (openai, responses, anthropic, llama_cpp, embeddings)
        for route in api.routes(services)
        for prefix in ("/v1", "")
    ]

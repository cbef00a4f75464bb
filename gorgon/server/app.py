"""The routes."""

import base64
import hashlib
import re
import time
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from gorgon.engine import Engine
from gorgon.protocol.chat import ChatExchange
from gorgon.protocol.completion import CompletionExchange
from gorgon.server.errors import HttpError
from gorgon.server.generation import GenerationRoute
from gorgon.server.guards import check_caller
from gorgon.server.metrics import Metrics
from gorgon.server.settings import Settings


def create_app(engine: Engine, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from elsewhere
    metrics = Metrics(engine)
    page = Path(__file__).with_name("chat.html").read_text(encoding="utf-8")
    page_headers = {"content-security-policy": _content_policy(page)}
    model = {
        "id": settings.model_name or engine.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "gorgon",
        "max_model_len": engine.context_window_size,
    }

    async def admit(request: Request) -> None:
        check_caller(request, settings)

    guarded = [Depends(admit)]
    for path, kind in (("/chat/completions", ChatExchange), ("/completions", CompletionExchange)):
        route = GenerationRoute(kind, engine, settings, metrics)
        # Without the prefix too, for clients whose base URL lacks it.
        app.router.routes += [Route(prefix + path, route, methods=["POST"]) for prefix in ("/v1", "")]

    @app.get("/v1/models", dependencies=guarded)
    @app.get("/models", dependencies=guarded)
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def describe_model(name: str) -> dict[str, Any]:
        if name != model["id"]:
            raise HttpError(404, f"there is no model {name[:100]!r}; ask for {model['id']!r}", "model_not_found")
        return model

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        if engine.closed:
            raise HttpError(503, "the engine has stopped; restart the server")
        return {"status": "ok"}

    @app.get("/metrics", dependencies=guarded)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def chat_page() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @app.exception_handler(HttpError)
    async def refuse(request: Request, error: HttpError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{request.method} {request.scope['path'][:100]} is not served; see /v1/models or /v1/chat/completions"
        )
        response = HttpError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    if settings.allowed_origins:
        origins = settings.allowed_origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


def _content_policy(page: str) -> str:
    """Returns a policy that lets the page run its own script and style, and reach only this server."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)

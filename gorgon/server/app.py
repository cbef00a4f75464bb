"""The routes."""

import time
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from gorgon.server.apis import api_routes
from gorgon.server.errors import HttpError
from gorgon.server.guards import check_caller
from gorgon.server.listing import model_entry, model_list
from gorgon.server.log import RequestLog
from gorgon.server.metrics import Metrics
from gorgon.server.model_route import Services
from gorgon.server.models import Models
from gorgon.server.page import page_routes
from gorgon.server.settings import Settings


def create_app(models: Models, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from elsewhere
    metrics = Metrics(models)
    started = int(time.time())

    async def admit(request: Request) -> None:
        check_caller(request, settings)

    guarded = [Depends(admit)]
    app.router.routes += api_routes(Services(settings, models, metrics))
    app.router.routes += page_routes()

    @app.get("/v1/models", dependencies=guarded)
    @app.get("/models", dependencies=guarded)
    async def list_models() -> dict[str, Any]:
        return model_list([model_entry(model, started, settings.request_defaults) for model in models.all])

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def describe_model(name: str) -> dict[str, Any]:
        return model_entry(models.named(name), started, settings.request_defaults)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        if models.only and not models.only.loaded:
            raise HttpError(503, "the engine has stopped; send a request to load it again, or restart the server")
        return {"status": "ok"}

    @app.get("/metrics", dependencies=guarded)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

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
        methods = ["GET", "POST", "DELETE"]
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=methods, allow_headers=["*"])
    app.add_middleware(RequestLog)
    return app

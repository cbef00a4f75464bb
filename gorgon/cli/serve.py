"""`gorgon serve`."""

import functools
from typing import Annotated, Any

from typer import Argument, Option

from gorgon.cli.flags import MODEL_PANEL, with_shared_flags
from gorgon.errors import GorgonError
from gorgon.server.settings import DRAIN_SECONDS, MAX_BODY, MAX_IMAGE_BODY, MAX_QUEUE, SEND_TIMEOUT, Settings

_network = functools.partial(Option, rich_help_panel="Network")
_limit = functools.partial(Option, rich_help_panel="Limits")
_of_a_model = functools.partial(Option, rich_help_panel=MODEL_PANEL)


@with_shared_flags
def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Hub id or URL, org/repo:TAG, GGUF file, checkpoint, adapter or bundle folder. "
            "Several are loaded as requests name them, within --max-memory.",
        ),
    ],
    host: Annotated[str, _network(help="0.0.0.0 opens the server to the network.")] = "127.0.0.1",
    port: Annotated[int, _network(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model_name: Annotated[
        list[str] | None, _of_a_model(help="The name that clients see; once for each model, in their order.")
    ] = None,
    model_option: Annotated[
        list[str] | None,
        _of_a_model(metavar="NAME:OPTION=VALUE", help="For one model, such as small:draft=DIR; may be repeated."),
    ] = None,
    api_key: Annotated[str | None, _network(envvar="GORGON_API_KEY", help="Clients must send it.")] = None,
    allow_origin: Annotated[
        list[str] | None, _network(help="A web origin that may call the server, or *; may be repeated.")
    ] = None,
    max_queue: Annotated[int, _limit(min=1, help="Requests that may wait; more get 429.")] = MAX_QUEUE,
    max_body: Annotated[int, _limit(min=1, help="Bytes in a request; more get 413.")] = MAX_BODY,
    max_image_body: Annotated[int, _limit(min=0, help="Further bytes for a request's images.")] = MAX_IMAGE_BODY,
    format_limits: Annotated[
        bool, _limit(help="Refuse strict schemas and grammars so large that they would hold up other clients.")
    ] = True,
    drain_seconds: Annotated[
        float, _limit(min=0, max=86400, help="How long requests may run on after SIGTERM.")
    ] = DRAIN_SECONDS,
    send_timeout: Annotated[
        float, _limit(min=0.1, max=86400, help="Seconds after which a client that does not read is dropped.")
    ] = SEND_TIMEOUT,
    *,
    engine_options: dict[str, Any],
    request_options: dict[str, Any],
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. Sampling flags set the defaults of requests."""
    from gorgon.server import run
    from gorgon.server.offers import read_offers

    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise GorgonError("the API key is empty, padded or not ASCII; give another, or none")
    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        allowed_origins=[origin.removesuffix("/") for origin in allow_origin or ()],
        max_body=max_body,
        max_image_body=max_image_body,
        max_queue=max_queue,
        format_limits=format_limits,
        drain_seconds=drain_seconds,
        send_timeout=send_timeout,
        request_defaults=request_options,
    )
    run.serve(lambda: read_offers(models, model_name or (), engine_options, model_option or ()), settings)

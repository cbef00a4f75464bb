"""Serves the chat page's files."""

from pathlib import Path

from fastapi import Request, Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent
# Not from `mimetypes`, which follows Windows' registry, where a script is often text/plain.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
_CONTENT_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the tab's icon, and the user's own images
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, `innerHTML` and every other way of turning text into markup throws.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # so that an upgrade never mixes the modules of two releases
}


def page_routes() -> list[Route]:
    files = {"/": _FOLDER / "index.html"}
    for path in (_FOLDER / "static").rglob("*"):
        if path.suffix in _MEDIA_TYPES:
            files[f"/{path.relative_to(_FOLDER).as_posix()}"] = path
    return [_file_route(address, path) for address, path in files.items()]


def _file_route(address: str, path: Path) -> Route:
    content = path.read_bytes()

    async def send_file(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return Route(address, send_file)

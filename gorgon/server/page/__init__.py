"""The chat page."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from starlette.routing import Route


def page_routes() -> list[Route]:
    page = Path(__file__).with_name("chat.html").read_text(encoding="utf-8")
    headers = {"content-security-policy": _content_policy(page)}

    async def chat_page(request: Request) -> Response:
        return HTMLResponse(page, headers=headers)

    return [Route("/", chat_page)]


def _content_policy(page: str) -> str:
    """Returns a policy that lets the page run its own script and style, and reach only this server."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)

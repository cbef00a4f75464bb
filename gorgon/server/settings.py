"""What `gorgon serve` can be told, beside the engine's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BODY = 4 << 20
MAX_IMAGE_BODY = 32 << 20  # the largest image fits, in base64
MAX_QUEUE = 256
DRAIN_SECONDS = 30.0
SEND_TIMEOUT = 600.0  # seconds, as long as OpenAI's client waits for a server


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    max_body: int = MAX_BODY
    max_queue: int = MAX_QUEUE
    format_limits: bool = True
    drain_seconds: float = DRAIN_SECONDS
    send_timeout: float = SEND_TIMEOUT
    request_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_image_body: int = MAX_IMAGE_BODY

"""Gorgon: an on-device LLM engine."""

from typing import TYPE_CHECKING, Any

from gorgon.errors import GorgonError

if TYPE_CHECKING:
    from gorgon.async_engine import AsyncEngine
    from gorgon.engine import Engine

__all__ = ["AsyncEngine", "Engine", "GorgonError", "__version__"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `gorgon --help` and the compiler do not load the runtime.
    if name == "Engine":
        from gorgon.engine import Engine

        return Engine
    if name == "AsyncEngine":
        from gorgon.async_engine import AsyncEngine

        return AsyncEngine
    raise AttributeError(f"module 'gorgon' has no attribute {name!r}")

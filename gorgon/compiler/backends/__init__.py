"""The compiler's back ends. Each is the `BACKEND` of a package here, which `gorgon.formats.backends` registers."""

import importlib

from gorgon.compiler.backends.base import Backend
from gorgon.errors import GorgonError
from gorgon.formats.backends import BACKENDS, Target


def find_backend(name: str) -> Backend:
    return importlib.import_module(f"{__name__}.{name}").BACKEND


def find_target(name: str) -> Target:
    """Returns what `--target NAME` stands for."""
    backends = [find_backend(each) for each in reversed(BACKENDS)]
    for backend in backends:
        if name in backend.target_names:
            return backend.target(name)
    known = ", ".join(each for backend in backends for each in backend.target_names)
    raise GorgonError(
        f"there is no target {name!r} on this machine; give {known}, or use `gorgon package` for other systems"
    )

"""The devices that a library can be loaded on. Each back end of `formats.backends.BACKENDS` has a package here."""

import importlib

from gorgon.runtime.backends.base import Device


def find_device(backend: str) -> type[Device]:
    """Imports the back end's `device` module, and returns the class that it exports as `DEVICE`."""
    return importlib.import_module(f"{__name__}.{backend}.device").DEVICE

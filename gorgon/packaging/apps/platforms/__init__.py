"""What each `device` of a package config gets beside its bundles."""

from pathlib import Path
from typing import Protocol

from gorgon.cache import Cache
from gorgon.compiler.backends.cpu.platforms import Platform
from gorgon.packaging.apps.libraries import AppLibrary
from gorgon.packaging.apps.platforms.android import Android
from gorgon.packaging.apps.platforms.desktop import LinkedDesktop, SdkDesktop
from gorgon.packaging.apps.platforms.ios import Ios


class AppDevice(Protocol):
    """A `device` of a package config. The constructor finds its tools, and fails if a needed one is missing."""

    platforms: tuple[Platform, ...]

    def write(self, libraries: list[AppLibrary], folder: Path, output: Path, cache: Cache) -> list[str]:
        """Fills `folder`, which will become `output`, and returns the steps that remain for the developer."""


def find_device(name: str, use_sdk: bool) -> AppDevice:
    if name == "android":
        return Android(use_sdk)
    if name in ("iphone", "macabi"):
        return Ios(name, use_sdk)
    return SdkDesktop(name, use_sdk) if name in ("macos", "windows") else LinkedDesktop(name)

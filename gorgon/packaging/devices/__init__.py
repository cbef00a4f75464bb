"""What each `device` of a package config gets beside its bundles."""

from pathlib import Path
from typing import Protocol

from gorgon.compiler.platforms import Platform
from gorgon.packaging.cache import Cache
from gorgon.packaging.devices.android import Android
from gorgon.packaging.devices.desktop import LinkedDesktop, SdkDesktop
from gorgon.packaging.devices.ios import Ios
from gorgon.packaging.libraries import Library


class Device(Protocol):
    """Making one finds its tools, and fails if one that it cannot do without is missing."""

    platforms: tuple[Platform, ...]

    def write(self, libraries: list[Library], folder: Path, output: Path, cache: Cache) -> list[str]:
        """Fills `folder`, which will become `output`, and returns the steps that remain for the developer."""


def find_device(name: str, use_sdk: bool) -> Device:
    if name == "android":
        return Android(use_sdk)
    if name in ("iphone", "macabi"):
        return Ios(name, use_sdk)
    return SdkDesktop(name, use_sdk) if name in ("macos", "windows") else LinkedDesktop(name)

"""The operating systems and architectures that a library can be compiled for."""

import sys
from dataclasses import dataclass, replace

from gorgon.errors import GorgonError
from gorgon.formats.backends import CPU, Target
from gorgon.support import host


@dataclass(frozen=True)
class Platform:
    name: str
    system: str
    architecture: str
    triple: str  # LLVM's, with the oldest release of the system; empty for LLVM's default

    @property
    def isas(self) -> tuple[str, ...]:
        """The instruction sets that a bundle for it holds, best first. The last runs on any of its CPUs."""
        isas = host.architecture_isas(self.architecture)
        return tuple(isa for isa in isas if not (self.apple and isa == "avx_vnni"))  # no Mac has it

    @property
    def runnable_variants(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.isas, "portable"]))

    @property
    def target(self) -> Target:
        return Target(CPU, self.isas, self.name)

    @property
    def linked(self) -> bool:
        """Says whether the result is a shared library. Otherwise it is objects, which the platform's SDK links."""
        return self.name == "host" or self.system == "linux"

    @property
    def apple(self) -> bool:
        return "-apple-" in self.triple

    def object_file(self, isa: str) -> str:
        return f"model_{isa}.{'obj' if self.system == 'windows' else 'o'}"


_NAMED = (
    Platform("linux-x86_64", "linux", "x86_64", "x86_64-unknown-linux-gnu"),
    Platform("linux-aarch64", "linux", "aarch64", "aarch64-unknown-linux-gnu"),
    Platform("android-arm64", "android", "aarch64", "aarch64-unknown-linux-android24"),
    Platform("android-x86_64", "android", "x86_64", "x86_64-unknown-linux-android24"),
    Platform("ios-arm64", "ios", "aarch64", "arm64-apple-ios15.0"),
    Platform("ios-simulator-arm64", "ios-simulator", "aarch64", "arm64-apple-ios15.0-simulator"),
    Platform("ios-simulator-x86_64", "ios-simulator", "x86_64", "x86_64-apple-ios15.0-simulator"),
    Platform("maccatalyst-arm64", "maccatalyst", "aarch64", "arm64-apple-ios15.0-macabi"),
    Platform("maccatalyst-x86_64", "maccatalyst", "x86_64", "x86_64-apple-ios15.0-macabi"),
    Platform("macos-arm64", "macos", "aarch64", "arm64-apple-macos12.0"),
    Platform("macos-x86_64", "macos", "x86_64", "x86_64-apple-macos12.0"),
    Platform("windows-x86_64", "windows", "x86_64", "x86_64-pc-windows-msvc"),
)


def host_platform() -> Platform:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    for platform in _NAMED:
        if (platform.system, platform.architecture) == (system, host.architecture()):
            return replace(platform, name="host")
    return Platform("host", system, host.architecture(), "")


HOST = host_platform()
PLATFORMS = {platform.name: platform for platform in (HOST, *_NAMED)}


def find_platform(name: str) -> Platform:
    if name not in PLATFORMS:
        raise GorgonError(f"there is no platform {name!r}; give one of {', '.join(PLATFORMS)}")
    return PLATFORMS[name]

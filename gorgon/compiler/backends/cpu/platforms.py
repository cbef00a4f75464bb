"""The operating systems and architectures that a library can be compiled for. Needs no TVM."""

import sys
from dataclasses import dataclass, replace

from gorgon.compiler.backends.cuda.toolchain import find_cuda_compiler
from gorgon.errors import GorgonError
from gorgon.formats.manifest import GPU_PLATFORM
from gorgon.support import host
from gorgon.tir_kernels.cuda.architectures import ARCHITECTURES


@dataclass(frozen=True)
class Platform:
    name: str
    system: str
    architecture: str
    triple: str  # LLVM's, with the oldest release of the system; empty for LLVM's default

    @property
    def isas(self) -> tuple[str, ...]:
        """Best first. The last runs on any CPU of the architecture."""
        return tuple(ARCHITECTURES) if self.name == GPU_PLATFORM else host.architecture_isas(self.architecture)

    @property
    def linked(self) -> bool:
        """Whether the result is a shared library. Otherwise it is objects, which the platform's own SDK links."""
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
CUDA = Platform(GPU_PLATFORM, "any", "gpu", "")
PLATFORMS = {platform.name: platform for platform in (HOST, *_NAMED)}


def find_platform(name: str) -> Platform:
    if name == CUDA.name:
        return CUDA
    if name not in PLATFORMS:
        raise GorgonError(f"there is no platform {name!r}; give one of {', '.join(PLATFORMS)}")
    return PLATFORMS[name]


def find_target(target: str) -> tuple[Platform, tuple[str, ...]]:
    """The platform and the variants of a bundle, from `--target`."""
    if target == "host":
        return HOST, (host.default_isa(),)
    if target in (*HOST.isas, "portable"):
        return HOST, (target,)
    if target in CUDA.isas:
        return CUDA, (target,)
    if target == CUDA.name:
        return CUDA, tuple(isa for isa in CUDA.isas if isa in find_cuda_compiler().architectures)
    if target in PLATFORMS and PLATFORMS[target].linked:
        return PLATFORMS[target], PLATFORMS[target].isas
    linked = [name for name, platform in PLATFORMS.items() if platform.linked]
    known = ", ".join(dict.fromkeys([*linked, *HOST.isas, "portable", CUDA.name, *CUDA.isas]))
    raise GorgonError(
        f"there is no target {target!r} on this machine; give {known}, or use `gorgon package` for other systems"
    )

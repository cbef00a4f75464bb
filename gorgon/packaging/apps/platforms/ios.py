"""iOS and Mac Catalyst: a Swift package with the runtime's sources, and the models' code as an XCFramework."""

import plistlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from gorgon.cache import Cache
from gorgon.compiler.backends.cpu.platforms import PLATFORMS, Platform
from gorgon.packaging.apps.cmake import NATIVE, TEMPLATES, run_tool
from gorgon.packaging.apps.libraries import AppLibrary
from gorgon.packaging.apps.platforms import macho
from gorgon.packaging.apps.platforms.linking import copy_objects, copy_tree, write_symbol_table
from gorgon.support.progress import stage

_PACKAGE = Path("lib", "Gorgon")
_ARCHIVE = "libgorgon_models.a"
_SYSTEMS = {"iphone": ("ios", "ios-simulator"), "macabi": ("maccatalyst",)}
_VARIANTS = {"ios-simulator": "simulator", "maccatalyst": "maccatalyst"}
_DESTINATIONS = {"ios": "iOS", "ios-simulator": "iOS Simulator", "maccatalyst": "macOS,variant=Mac Catalyst"}
_ARCHITECTURES = {"aarch64": "arm64", "x86_64": "x86_64"}


class Ios:
    def __init__(self, name: str, use_sdk: bool) -> None:
        self._systems = _SYSTEMS[name]
        self.platforms = tuple(platform for platform in PLATFORMS.values() if platform.system in self._systems)
        self._has_xcode = use_sdk and _has_xcode()

    def write(self, libraries: list[AppLibrary], folder: Path, output: Path, cache: Cache) -> list[str]:
        package = folder / _PACKAGE
        sources = package / "Sources" / "CGorgon"
        copy_tree(TEMPLATES / "swift", package)
        copy_tree(NATIVE, sources)
        # SwiftPM would compile the example, and warn about the CMake file.
        shutil.rmtree(sources / "examples")
        (sources / "CMakeLists.txt").unlink()
        write_symbol_table(libraries, sources / "core" / "model_table.c")
        copy_objects(libraries, package / "models")
        self._write_framework(libraries, package / "GorgonModels.xcframework")
        add = (
            f"In Xcode, add {output / _PACKAGE} as a local package, and {output / 'bundle'} to the app as a folder "
            "reference"
        )
        if not self._has_xcode:
            return [add, "The package's C and Swift sources are not compiled yet. Xcode compiles them with the app"]
        for system in self._systems:
            with stage(f"Building the Swift package for {system}"), tempfile.TemporaryDirectory() as build:
                options = ("-destination", f"generic/platform={_DESTINATIONS[system]}", "-derivedDataPath", build)
                run_tool("xcodebuild", "build", "-quiet", "-scheme", "Gorgon", *options, folder=package)
        return [add]

    def _write_framework(self, libraries: list[AppLibrary], framework: Path) -> None:
        listed = []
        for system in self._systems:
            slices = {each.architecture: _archive(libraries, each) for each in self.platforms if each.system == system}
            architectures = [_ARCHITECTURES[name] for name in slices]
            variant = _VARIANTS.get(system)
            identifier = "-".join(filter(None, ("ios", "_".join(architectures), variant)))
            (framework / identifier).mkdir(parents=True)
            (framework / identifier / _ARCHIVE).write_bytes(macho.universal(slices))
            listed.append(
                {
                    "LibraryIdentifier": identifier,
                    "LibraryPath": _ARCHIVE,
                    "SupportedArchitectures": architectures,
                    "SupportedPlatform": "ios",
                    **({"SupportedPlatformVariant": variant} if variant else {}),
                }
            )
        info = {"AvailableLibraries": listed, "CFBundlePackageType": "XFWK", "XCFrameworkFormatVersion": "1.0"}
        (framework / "Info.plist").write_bytes(plistlib.dumps(info))


def _archive(libraries: list[AppLibrary], platform: Platform) -> bytes:
    return macho.archive(
        [
            (f"{library.name}_{path.name}", path.read_bytes(), symbols)
            for library in libraries
            for path, symbols in library.objects(platform).items()
        ]
    )


def _has_xcode() -> bool:
    # Every Mac has an xcodebuild, which fails until Xcode is installed.
    program = shutil.which("xcodebuild")
    return bool(program and subprocess.run([program, "-version"], capture_output=True, check=False).returncode == 0)

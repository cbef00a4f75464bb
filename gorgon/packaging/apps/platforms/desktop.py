"""Desktops: the runtime as a shared and a static library, its header, a CMake package, and gorgon-chat."""

import os
import shutil
import subprocess
from itertools import zip_longest
from pathlib import Path

from gorgon.cache import RECORD_NAME, Cache
from gorgon.compiler.backends.cpu.platforms import HOST, PLATFORMS, Platform
from gorgon.compiler.backends.cpu.toolchain import find_c_compiler
from gorgon.packaging.apps.cmake import NATIVE, TEMPLATES, CMake
from gorgon.packaging.apps.libraries import AppLibrary
from gorgon.packaging.apps.platforms import macho
from gorgon.packaging.apps.platforms.linking import copy_objects, copy_tree, write_cmake_lists, write_symbol_table
from gorgon.packaging.apps.wheel import write_runtime_wheel
from gorgon.support.progress import stage
from gorgon.support.sources import source_digest

_PROJECT = Path("lib", "gorgon")


class LinkedDesktop:
    """This machine, or Linux on any. Each bundle brings its own model.so, which Python can load too."""

    def __init__(self, name: str) -> None:
        self.platforms: tuple[Platform, ...] = (PLATFORMS[name],)
        self._compiler = find_c_compiler(PLATFORMS[name])
        self._cmake = CMake.find()

    def write(self, libraries: list[AppLibrary], folder: Path, output: Path, cache: Cache) -> list[str]:
        [platform] = self.platforms
        program, *flags = self._compiler
        settings = {"CMAKE_C_COMPILER": ";".join([str(shutil.which(program)), *flags])}
        if platform.triple != HOST.triple:
            settings |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": platform.architecture}
        key = {
            **settings,
            "version": subprocess.run([*self._compiler, "--version"], capture_output=True, check=False).stdout.hex(),
            "flags": [os.environ.get(name) for name in ("CFLAGS", "LDFLAGS")],
            "source": source_digest("runtime/native"),
        }

        def build(prefix: Path) -> None:
            with stage(f"Building the runtime for {platform.name}"):
                self._cmake.install(NATIVE, prefix, settings)

        built = cache.obtain("runtime", key, f"the embedded runtime ({platform.name})", build)
        shutil.copytree(built, folder, ignore=shutil.ignore_patterns(RECORD_NAME), dirs_exist_ok=True)
        write_runtime_wheel(folder / "python")
        return []


class SdkDesktop:
    """macOS and Windows, which only their own SDKs link for. The models go into the runtime."""

    def __init__(self, name: str, use_sdk: bool) -> None:
        self._name = name
        self.platforms = tuple(each for each in PLATFORMS.values() if each.name.startswith(f"{name}-"))
        self._cmake = CMake.find() if use_sdk and HOST.system == name and _has_sdk(name) else None

    def write(self, libraries: list[AppLibrary], folder: Path, output: Path, cache: Cache) -> list[str]:
        project = folder / _PROJECT
        models = project / "models"
        copy_tree(TEMPLATES / "desktop", project)
        copy_tree(NATIVE, project / "runtime")
        copies = copy_objects(libraries, models)
        objects = universal_objects(copies, models) if self._name == "macos" else copies[self.platforms[0]]
        write_cmake_lists({"MODEL_OBJECTS": objects}, models)
        write_symbol_table(libraries, models / "table.c")
        if self._cmake:
            with stage(f"Building the runtime for {self._name}"):
                self._cmake.install(project, folder, {})
            return []
        machine = (
            "a Mac with Xcode's command line tools" if self._name == "macos" else "Windows with Visual Studio 2022"
        )
        build = (_PROJECT / "build").as_posix()
        commands = (
            f"cmake -S {_PROJECT.as_posix()} -B {build}",
            f"cmake --build {build} --config Release",
            f"cmake --install {build} --config Release --prefix .",
        )
        return [f"On {machine}, link the runtime and gorgon-chat. In {output}, run: {' && '.join(commands)}"]


def _has_sdk(system: str) -> bool:
    if system == "macos":
        return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode == 0
    return Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe").is_file()


def universal_objects(copies: dict[Platform, list[Path]], folder: Path) -> list[Path]:
    """Pairs the architectures' objects, since a universal build hands every file to the linker of each.

    The architecture with fewer variants is filled up with empty objects.
    """
    from gorgon.compiler.backends.cpu.codegen import empty_object  # it loads TVM, which other devices may not need

    joined = []
    for index, paths in enumerate(zip_longest(*copies.values())):
        slices = {
            platform.architecture: path.read_bytes() if path else empty_object(platform)
            for platform, path in zip(copies, paths, strict=True)
        }
        joined.append(folder / f"universal_{index}.o")
        joined[-1].write_bytes(macho.universal(slices))
    return joined

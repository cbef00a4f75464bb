"""Android: a Gradle library module with the runtime, the models' code, JNI and a Java API."""

import os
import re
from pathlib import Path

from gorgon.cache import Cache
from gorgon.compiler.backends.cpu.platforms import PLATFORMS, Platform
from gorgon.errors import GorgonError
from gorgon.packaging.apps.cmake import NATIVE, TEMPLATES, CMake
from gorgon.packaging.apps.libraries import AppLibrary
from gorgon.packaging.apps.platforms.linking import copy_objects, copy_tree, write_cmake_lists, write_symbol_table
from gorgon.support.files import expand_home
from gorgon.support.progress import stage

_MODULE = Path("lib", "gorgon4j")
_ABIS = {"android-arm64": "arm64-v8a", "android-x86_64": "x86_64"}
_API_LEVEL = 24
_TOOLCHAIN = "build/cmake/android.toolchain.cmake"
_USUAL_SDKS = ("~/Android/Sdk", "~/Library/Android/sdk", "~/AppData/Local/Android/Sdk")


class Android:
    def __init__(self, use_sdk: bool) -> None:
        self.platforms: tuple[Platform, ...] = tuple(PLATFORMS[name] for name in _ABIS)
        self._ndk = find_ndk() if use_sdk else None
        self._cmake = CMake.find() if self._ndk else None

    def write(self, libraries: list[AppLibrary], folder: Path, output: Path, cache: Cache) -> list[str]:
        main = folder / _MODULE / "src" / "main"
        models = main / "cpp" / "models"
        copy_tree(TEMPLATES / "android", folder / _MODULE)
        copy_tree(NATIVE, main / "cpp" / "runtime")
        copies = copy_objects(libraries, models)
        write_cmake_lists({f"MODEL_OBJECTS_{_ABIS[each.name]}": paths for each, paths in copies.items()}, models)
        write_symbol_table(libraries, models / "table.c")
        include = (
            f'Add the module to settings.gradle: include(":gorgon4j"); '
            f'project(":gorgon4j").projectDir = file("{(output / _MODULE).as_posix()}")'
        )
        if not (self._ndk and self._cmake):
            return [
                include,
                "libgorgon_jni.so is not linked yet. Gradle links it once the NDK and CMake are installed in Android "
                "Studio's SDK Manager; or set ANDROID_NDK and rerun",
            ]
        for abi in _ABIS.values():
            settings = {"ANDROID_ABI": abi, "ANDROID_PLATFORM": f"android-{_API_LEVEL}"}
            with stage(f"Building the runtime for {abi} with {self._ndk}"):
                toolchain = {"CMAKE_TOOLCHAIN_FILE": self._ndk / _TOOLCHAIN}
                self._cmake.install(main / "cpp", main / "jniLibs" / abi, {**toolchain, **settings})
        return [include]


def find_ndk() -> Path | None:
    """Returns the NDK that the environment names, else the newest in an Android SDK, else None."""
    for variable in ("ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"):
        if named := os.environ.get(variable):
            if not (expand_home(named) / _TOOLCHAIN).is_file():
                raise GorgonError(f"{variable} is {named}, which has no {_TOOLCHAIN}; correct it, or pass --no-sdk")
            return expand_home(named).absolute()
    for sdk in filter(None, (os.environ.get("ANDROID_HOME"), os.environ.get("ANDROID_SDK_ROOT"), *_USUAL_SDKS)):
        if ndks := [path.parents[2] for path in expand_home(sdk).absolute().glob(f"ndk/*/{_TOOLCHAIN}")]:
            return max(ndks, key=lambda ndk: [int(number) for number in re.findall(r"\d+", ndk.name)])
    return None

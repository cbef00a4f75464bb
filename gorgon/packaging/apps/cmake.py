"""Builds the embedded runtime with CMake."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gorgon.errors import GorgonError
from gorgon.support.files import one_line
from gorgon.support.full_disk import check_tool_output, temporary_folder, tool_environment
from gorgon.support.host import available_cores
from gorgon.support.sources import PACKAGE_FOLDER

NATIVE = PACKAGE_FOLDER / "runtime" / "native"
TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class CMake:
    program: str
    generator: tuple[str, ...]

    @classmethod
    def find(cls) -> "CMake":
        program = _find_tool("cmake")
        ninja = _find_tool("ninja")
        if not program:
            raise GorgonError("building the runtime needs CMake, and cmake is not on PATH; run `pip install cmake`")
        if os.name == "nt":  # CMake finds Visual Studio itself
            return cls(program, ())
        if ninja:
            return cls(program, ("-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"))
        if not shutil.which("make"):
            raise GorgonError(
                "building the runtime needs ninja or make, and neither is on PATH; run `pip install ninja`"
            )
        return cls(program, ("-G", "Unix Makefiles"))

    def install(self, project: Path, prefix: Path, settings: Mapping[str, object]) -> None:
        """Builds a release of the project in a temporary folder, and installs it stripped."""
        definitions = [f"-D{name}={value}" for name, value in {"CMAKE_BUILD_TYPE": "Release", **settings}.items()]
        with temporary_folder("gorgon-build-") as build:
            run_tool(self.program, "-S", project, "-B", build, *self.generator, *definitions)
            run_tool(self.program, "--build", build, "--config", "Release", "--parallel", available_cores())
            run_tool(self.program, "--install", build, "--config", "Release", "--prefix", prefix, "--strip")


def run_tool(*command: object, folder: Path | None = None) -> None:
    """Runs a build tool. If it fails, the error quotes its output from the first line that says "error"."""
    words = list(map(str, command))
    # DESTDIR would move the installed files out of the package.
    environment = {name: value for name, value in tool_environment().items() if name != "DESTDIR"}
    result = subprocess.run(
        words,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    if result.returncode:
        check_tool_output(result.stdout, "the output")
        start = result.stdout.lower().find("error")
        cause = result.stdout[result.stdout.rfind("\n", 0, start) + 1 :] if start >= 0 else result.stdout[-300:]
        raise GorgonError(
            f"{Path(words[0]).name} could not build the runtime: {one_line(cause, 400)}; check the compiler or SDK"
        )


def _find_tool(name: str) -> str | None:
    # pip's copies lie beside Python, which is off PATH unless the virtual environment is active.
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))

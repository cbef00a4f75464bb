"""The C compiler that links a library and builds its thread pool. Needs no TVM."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from gorgon.compiler.platforms import HOST, Platform
from gorgon.errors import GorgonError

_POOL_SOURCE = Path(__file__).parent.parent / "runtime" / "native" / "pool.c"
_OLDEST_GLIBC = "2.28"


def find_c_compiler(platform: Platform = HOST) -> list[str]:
    """The system's compiler for this machine, or for Linux on another."""
    variable = _compiler_variable(platform)
    if _is_native(platform):
        task, usual, package = "a model", ["cc", "gcc", "clang"], "gcc or clang"
    else:
        task, usual = f"for {platform.name}", [f"{platform.architecture}-linux-gnu-gcc"]
        package = f"gcc-{platform.architecture.replace('_', '-')}-linux-gnu"
    named = shlex.split(os.environ.get(variable, ""))
    commands = [named] if named else [[name] for name in usual]
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise GorgonError(
        f"compiling {task} needs a C compiler, and {commands[0][0]} is not on PATH; "
        f"install {package}, or name one in {variable}"
    )


def find_linker(platform: Platform) -> list[str]:
    """The system's compiler, or else the one in Zig's Python package."""
    try:
        return find_c_compiler(platform)
    except GorgonError as error:
        if os.environ.get(_compiler_variable(platform)):
            raise
        if not importlib.util.find_spec("ziglang"):
            raise GorgonError(f"{error}, or run `pip install ziglang`") from error
    # Left to itself, Zig compiles for this very CPU, and a bundle must run on others.
    target = [] if _is_native(platform) else ["-target", f"{platform.architecture}-linux-gnu.{_OLDEST_GLIBC}"]
    return [sys.executable, "-P", "-m", "ziglang", "cc", "-mcpu=baseline", *target]


def _is_native(platform: Platform) -> bool:
    return (platform.system, platform.architecture) == (HOST.system, HOST.architecture)


def _compiler_variable(platform: Platform) -> str:
    return "CC" if _is_native(platform) else f"GORGON_CC_{platform.architecture.upper()}"


def link(objects: list[Path], library: Path, platform: Platform) -> None:
    # Each library keeps to its own copy of the pool, whatever else the process has loaded.
    binding = [] if platform.apple else ["-Wl,-Bsymbolic"]
    flags = ["-O2", "-std=c11", "-shared", "-fPIC", "-pthread", *binding]
    command = [*find_linker(platform), *flags, *map(str, objects), str(_POOL_SOURCE), "-o", str(library), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        cause = " ".join(result.stderr.split())[-300:]
        raise GorgonError(f"{command[0]} could not link the model: {cause}; check the C compiler and the free space")

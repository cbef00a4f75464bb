"""The C compiler that links a library and builds its thread pool."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from gorgon.compiler.backends.cpu.platforms import HOST, Platform
from gorgon.errors import GorgonError
from gorgon.support.files import one_line
from gorgon.support.full_disk import check_tool_output, temporary_folder, tool_environment
from gorgon.support.sources import PACKAGE_FOLDER

_POOL_SOURCES = [PACKAGE_FOLDER / "runtime" / "native" / "platform" / name for name in ("thread_pool.c", "cores.c")]
_OLDEST_GLIBC = "2.28"
_TRIAL_SOURCE = "#include <pthread.h>\npthread_t trial(void) { return pthread_self(); }\n"


def find_c_compiler(platform: Platform = HOST) -> list[str]:
    """Returns the system's compiler for this machine, or for Linux on another."""
    variable = _compiler_variable(platform)
    if _is_native(platform):
        task = "a model"
        usual = ["cc", "gcc", "clang"]
        package = "gcc or clang"
    else:
        task = f"for {platform.name}"
        usual = [f"{platform.architecture}-linux-gnu-gcc"]
        package = f"gcc-{platform.architecture.replace('_', '-')}-linux-gnu"
    try:
        named = shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise GorgonError(f"{variable} is not a command ({error}); correct or unset it") from error
    commands = [named] if named else [[name] for name in usual]
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise GorgonError(
        f"compiling {task} needs a C compiler, and {commands[0][0]} is not on PATH; "
        f"install {package}, or name one in {variable}"
    )


def find_linker(platform: Platform) -> list[str]:
    """Returns the system's compiler, or else the one in Zig's Python package."""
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


def check_linker(platform: Platform) -> None:
    """Links a trifle, since a compiler may be on PATH without its assembler, its linker or the C library's files."""
    _try_linking(_link_command(platform))


def link(objects: list[Path], library: Path, platform: Platform) -> None:
    command = _link_command(platform)
    if cause := _failure(command, [*objects, *_POOL_SOURCES], library, library.parent):
        raise GorgonError(f"{command[0]} could not link the model: {cause}; check the C compiler")


def _link_command(platform: Platform) -> tuple[str, ...]:
    # Each library keeps to its own copy of the pool, whatever else the process has loaded.
    binding = [] if platform.apple else ["-Wl,-Bsymbolic"]
    return *find_linker(platform), "-O2", "-std=c11", "-shared", "-fPIC", "-pthread", *binding


@functools.cache
def _try_linking(command: tuple[str, ...]) -> None:
    with temporary_folder() as folder:
        source = Path(folder) / "trial.c"
        source.write_text(_TRIAL_SOURCE)
        if cause := _failure(command, [source], source.with_suffix(".so")):
            raise GorgonError(
                f"{command[0]} cannot build a library: {cause}; install its linker and the C library's headers "
                "(build-essential on Debian, `xcode-select --install` on macOS)"
            )


def _failure(command: tuple[str, ...], inputs: list[Path], library: Path, folder: Path | None = None) -> str | None:
    """Links the library, and returns the reason if that fails. `folder` is given unless it is a temporary one."""
    arguments = [*command, *map(str, inputs), "-o", str(library), "-lm"]
    try:
        result = subprocess.run(
            arguments, capture_output=True, text=True, errors="replace", check=False, env=tool_environment()
        )
    except OSError as error:
        return str(error)
    if not result.returncode:
        return None
    check_tool_output(result.stderr, folder)
    return one_line(result.stderr) or f"status {result.returncode}"

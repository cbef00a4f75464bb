"""The C compiler that links a library and builds its thread pool. Needs no TVM."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from gorgon.compiler.platforms import HOST, Platform
from gorgon.errors import GorgonError

_POOL_SOURCE = Path(__file__).parent.parent / "runtime" / "native" / "pool.c"


def find_c_compiler(platform: Platform = HOST) -> list[str]:
    """The command that links for this machine, or for Linux on another."""
    if (platform.system, platform.architecture) == (HOST.system, HOST.architecture):
        task, variable, usual, package = "a model", "CC", ["cc", "gcc", "clang"], "gcc or clang"
    else:
        task, variable = f"for {platform.name}", f"GORGON_CC_{platform.architecture.upper()}"
        usual = [f"{platform.architecture}-linux-gnu-gcc"]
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


def link(objects: list[Path], library: Path, platform: Platform) -> None:
    # Each library keeps to its own copy of the pool, whatever else the process has loaded.
    binding = [] if platform.apple else ["-Wl,-Bsymbolic"]
    flags = ["-O2", "-std=c11", "-shared", "-fPIC", "-pthread", *binding]
    command = [*find_c_compiler(platform), *flags, *map(str, objects), str(_POOL_SOURCE), "-o", str(library), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        cause = " ".join(result.stderr.split())[-300:]
        raise GorgonError(f"{command[0]} could not link the model: {cause}; check the C compiler and the free space")

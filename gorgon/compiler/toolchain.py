"""The system's C compiler, which links a library and builds its thread pool. Needs no TVM."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from gorgon.errors import GorgonError

_POOL_SOURCE = Path(__file__).parent.parent / "runtime" / "native" / "pool.c"


def find_c_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise GorgonError(
        f"compiling a model needs a C compiler, and {named[0] if named else 'cc'} is not on PATH; "
        "install gcc or clang, or name one in CC"
    )


def link(objects: list[Path], library: Path) -> None:
    # Each library keeps to its own copy of the pool, whatever else the process has loaded.
    binding = [] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
    flags = ["-O2", "-std=c11", "-shared", "-fPIC", "-pthread", *binding]
    command = [*find_c_compiler(), *flags, *map(str, objects), str(_POOL_SOURCE), "-o", str(library), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        cause = " ".join(result.stderr.split())[-300:]
        raise GorgonError(f"{command[0]} could not link the model: {cause}; check the C compiler and the free space")

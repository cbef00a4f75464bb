"""Runs the compiler in a process of its own, so that the serving process never holds TVM's memory."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gorgon.compiler.backends.cpu.platforms import CUDA, find_platform
from gorgon.compiler.backends.cpu.toolchain import check_linker
from gorgon.compiler.backends.cuda.toolchain import find_cuda_compiler
from gorgon.compiler.request import LibraryRequest
from gorgon.errors import GorgonError

_MARK = "gorgon: "


def compile_library(request: LibraryRequest, folder: Path, report: Callable[[float], None]) -> None:
    if (platform := find_platform(request.platform)).linked:
        check_linker(platform)
    elif platform is CUDA:
        find_cuda_compiler(request.cuda_version)
    if "tvm" in sys.modules:  # then there is no memory to save
        from gorgon.compiler.build import build_library

        build_library(request, folder, report)
        return
    # -P keeps the working folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "TRANSFORMERS_VERBOSITY": "error",
    }
    with tempfile.TemporaryFile("w+") as source:
        source.write(request.to_json())
        source.seek(0)
        with subprocess.Popen(
            command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, errors="replace"
        ) as process:
            try:
                last_line = _follow(process, report)
            except BaseException:
                process.kill()
                raise
    if process.returncode:
        raise GorgonError(f"the compiler stopped with status {process.returncode}: {last_line}; please report this")


def _follow(process: subprocess.Popen[str], report: Callable[[float], None]) -> str:
    last_line = "no output"
    for line in process.stdout or ():
        if not line.startswith(_MARK):
            last_line = line.strip() or last_line
        elif isinstance(message := json.loads(line.removeprefix(_MARK)), str):
            raise GorgonError(message)
        else:
            report(message)
    return last_line


def _send(message: float | str) -> None:
    print(_MARK + json.dumps(message), flush=True)


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM and transformers would spend seconds importing it
    try:
        from gorgon.compiler.build import build_library

        build_library(LibraryRequest.from_json(sys.stdin.read()), Path(sys.argv[1]), _send)
    except GorgonError as error:
        _send(str(error))


if __name__ == "__main__":
    _main()

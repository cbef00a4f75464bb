"""Runs the compiler in a process of its own, so that the serving process never holds TVM's memory.

The worker reads a request on stdin. It answers with marked lines, each a share of the work done or an error's message.
Whatever else it prints, such as a traceback, is kept in a log if it fails.
"""

import faulthandler
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from gorgon.compiler.backends import find_backend
from gorgon.compiler.request import LibraryRequest
from gorgon.errors import GorgonError
from gorgon.home import gorgon_home
from gorgon.support.files import one_line

_MARK = "gorgon: "
_KEPT_LOGS = 20


def compile_library(
    request: LibraryRequest, folder: Path, report: Callable[[float], None], dump_folder: Path | None = None
) -> None:
    """Does what `build.build_library` does, and turns an unexpected failure into an error that names its log."""
    find_backend(request.target.backend).check_tools(request.target)
    if "tvm" in sys.modules:  # then there is no memory to save
        _compile_here(request, folder, report, dump_folder)
        return
    # -P keeps the working folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", "-m", __name__, str(folder), *([str(dump_folder)] if dump_folder else [])]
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
                output = _follow(process, report)
            except BaseException:
                process.kill()
                raise
    if process.returncode:
        raise _failure(f"stopped with status {process.returncode}", output, request)


def _compile_here(
    request: LibraryRequest, folder: Path, report: Callable[[float], None], dump_folder: Path | None
) -> None:
    from gorgon.compiler.build import build_library

    try:
        build_library(request, folder, report, dump_folder)
    except (GorgonError, OSError):
        raise
    except Exception as error:
        raise _failure("failed", traceback.format_exc(), request) from error


def _follow(process: subprocess.Popen[str], report: Callable[[float], None]) -> str:
    """Passes on the worker's messages, and returns the rest of its output."""
    output = []
    for line in process.stdout or ():
        if not line.startswith(_MARK):
            output.append(line)
        elif isinstance(message := json.loads(line.removeprefix(_MARK)), str):
            raise GorgonError(message)
        else:
            report(message)
    return "".join(output)


def _failure(what: str, output: str, request: LibraryRequest) -> GorgonError:
    last_line = one_line(output.strip().rpartition("\n")[2]) or "no output"
    try:
        where = f"with the traceback in {_write_log(f'{output}{os.linesep}The request: {request.to_json()}')}"
    except OSError as error:
        where = f"though its log could not be written ({error.strerror})"
    return GorgonError(f"the compiler {what}: {last_line}; please report this, {where}")


def _write_log(text: str) -> Path:
    folder = gorgon_home() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("compile-*.log"))[: 1 - _KEPT_LOGS]:
        old.unlink(missing_ok=True)
    path = folder / f"compile-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
    path.write_text(text + os.linesep, encoding="utf-8")
    return path


def _send(message: float | str) -> None:
    sys.stdout.write(f"{_MARK}{json.dumps(message)}\n")
    sys.stdout.flush()


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM and transformers would spend seconds importing it
    folder, *dump_folder = map(Path, sys.argv[1:])
    try:
        from gorgon.compiler.build import build_library

        # A crash then leaves Python's traceback before TVM's own, whose handler the import has installed.
        faulthandler.enable()
        build_library(LibraryRequest.from_json(sys.stdin.read()), folder, _send, *dump_folder)
    except GorgonError as error:
        _send(str(error))


if __name__ == "__main__":
    _main()

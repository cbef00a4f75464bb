"""Runs the compiler in a process of its own, so that the serving process never holds TVM's memory.

The worker reads a request on stdin. It answers with marked lines, each a number or an error's kind and message.
Whatever else it prints, such as a traceback, is kept in a log if it fails.
"""

import contextlib
import faulthandler
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from gorgon.compiler.backends import find_backend
from gorgon.compiler.request import LibraryRequest
from gorgon.errors import DiskFull, GorgonError
from gorgon.home import gorgon_home
from gorgon.support.files import one_line
from gorgon.support.full_disk import raise_if_full

_MARK = "gorgon: "
_KEPT_LOGS = 20


def compile_library(
    request: LibraryRequest, folder: Path, report: Callable[[float], None], dump_folder: Path | None = None
) -> None:
    """Does what `build.build_library` does, and turns an unexpected failure into an error that names its log."""
    find_backend(request.target.backend).check_tools(request.target)
    _run(request, report, [folder, dump_folder] if dump_folder else [folder])


def check_model(request: LibraryRequest) -> int:
    """Raises what compiling would about the model's config, but quickly. Returns the model's longest context."""
    answers: list[float] = []
    _run(request, answers.append, folders=[])
    return int(answers[-1])


def _work(request: LibraryRequest, report: Callable[[float], None], folders: list[Path]) -> None:
    """Builds the library in the first folder, and dumps IR in any second. With none, it reports only the context."""
    from gorgon.compiler.build import build_library
    from gorgon.compiler.layers.weights import WeightScope
    from gorgon.compiler.models import build_model

    if folders:
        build_library(request, folders[0], report, *folders[1:])
    else:
        report(build_model(request.config, WeightScope("target", request.quantization)).context)


def _run(request: LibraryRequest, report: Callable[[float], None], folders: list[Path]) -> None:
    if "tvm" in sys.modules:  # then there is no memory to save
        _run_here(request, report, folders)
        return
    # -P keeps the working folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", "-m", __name__, *map(str, folders)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "TRANSFORMERS_VERBOSITY": "error",
    }
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=environment, errors="replace") as process:
        assert process.stdin
        try:
            # The worker reads all of it before it prints, unless it dies first, which its status then tells.
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(request.to_json())
            output = _follow(process, report)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise_if_full(output)
        raise _failure(f"stopped with status {process.returncode}", output, request)


def _run_here(request: LibraryRequest, report: Callable[[float], None], folders: list[Path]) -> None:
    try:
        _work(request, report, folders)
    except (GorgonError, OSError):
        raise
    except Exception as error:
        raise_if_full(str(error))
        raise _failure("failed", traceback.format_exc(), request) from error


def _follow(process: Popen[str], report: Callable[[float], None]) -> str:
    """Passes on the worker's messages, and returns the rest of its output."""
    output = []
    for line in process.stdout or ():
        if not line.startswith(_MARK):
            output.append(line)
        elif isinstance(message := json.loads(line.removeprefix(_MARK)), dict):
            raise (DiskFull if message["disk_full"] else GorgonError)(message["error"])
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


def _send(message: float | dict[str, object]) -> None:
    sys.stdout.write(f"{_MARK}{json.dumps(message)}\n")
    sys.stdout.flush()


def _main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM and transformers would spend seconds importing it
    request = sys.stdin.read()
    try:
        import gorgon.compiler.build  # noqa: F401

        # A crash then leaves Python's traceback before TVM's own, whose handler the import has installed.
        faulthandler.enable()
        _work(LibraryRequest.from_json(request), _send, list(map(Path, sys.argv[1:])))
    except GorgonError as error:
        _send({"error": str(error), "disk_full": isinstance(error, DiskFull)})


if __name__ == "__main__":
    _main()

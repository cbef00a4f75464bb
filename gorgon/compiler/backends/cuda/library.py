"""Writes the file that stands in a GPU's bundle where a CPU's has its shared library."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gorgon.compiler.backends.cuda.codegen import cuda_source
from gorgon.compiler.backends.cuda.launches import PLAN_ATTRIBUTE
from gorgon.compiler.backends.cuda.toolchain import CudaCompiler
from gorgon.compiler.dump import IrDump
from gorgon.errors import GorgonError
from gorgon.support.host import available_cores
from gorgon.tir_kernels.cuda.architectures import Architecture

_PARTS = 4  # compiled side by side


def add_variant(module: Any, architecture: Architecture, compiler: CudaCompiler, path: Path, dump: IrDump) -> None:
    """The file is a zip archive. A variant's folder holds its plan, and its machine code in a few parts."""
    if architecture.name not in compiler.architectures:
        raise GorgonError(f"CUDA {compiler.major} as installed cannot compile for {architecture.name}; upgrade it")
    plan = json.loads(str(module.attrs[PLAN_ATTRIBUTE]))
    names = sorted(plan["launches"])
    parts = [names[index::_PARTS] for index in range(min(_PARTS, len(names)))]
    dump.text("plan.json", json.dumps(plan, indent=1))
    with ThreadPoolExecutor(available_cores()) as pool:
        jobs = []
        for index, part in enumerate(parts):
            source = cuda_source({name: module[name] for name in part}, plan["launches"])
            dump.text(f"kernels{index}.cu", source)
            jobs.append(pool.submit(compiler.compile, source, architecture.compiler_name))
        compiled = [job.result() for job in jobs]
    files = {"plan.json": json.dumps({**plan, "parts": parts, "overlaps": architecture.overlaps}).encode()}
    for index, code in enumerate(compiled):
        files[f"{index}.cubin"] = code.machine_code
        if architecture.portable:
            files[f"{index}.ptx"] = code.ptx
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(f"{architecture.name}/{name}"), content, zipfile.ZIP_DEFLATED)

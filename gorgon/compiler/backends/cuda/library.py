"""Writes the file that stands in a GPU's bundle where a CPU's has its shared library."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gorgon.compiler.backends.cuda.codegen import cuda_source
from gorgon.compiler.backends.cuda.launches import PLAN_ATTRIBUTE
from gorgon.compiler.backends.cuda.toolchain import CudaCompiler
from gorgon.errors import GorgonError
from gorgon.support.host import available_cores
from gorgon.tir_kernels.cuda.architectures import Architecture

_PARTS = 4  # compiled side by side


def add_variant(module: Any, architecture: Architecture, compiler: CudaCompiler, path: Path) -> None:
    """The file is a zip archive. A variant's folder holds its plan, and its machine code in a few parts."""
    if architecture.name not in compiler.architectures:
        raise GorgonError(f"CUDA {compiler.major} as installed cannot compile for {architecture.name}; upgrade it")
    plan = json.loads(str(module.attrs[PLAN_ATTRIBUTE]))
    names = sorted(plan["launches"])
    parts = [names[index::_PARTS] for index in range(min(_PARTS, len(names)))]
    with ThreadPoolExecutor(available_cores()) as pool:
        sources = (cuda_source({name: module[name] for name in part}, plan["launches"]) for part in parts)
        compiled = list(pool.map(lambda source: compiler.compile(source, architecture.compiler_name), sources))
    files = {"plan.json": json.dumps({**plan, "parts": parts, "overlaps": architecture.overlaps}).encode()}
    for index, part in enumerate(compiled):
        files[f"{index}.cubin"] = part.machine_code
        if architecture.portable:
            files[f"{index}.ptx"] = part.ptx
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(f"{architecture.name}/{name}"), content, zipfile.ZIP_DEFLATED)

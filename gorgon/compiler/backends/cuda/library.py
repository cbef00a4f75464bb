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
from gorgon.tir_kernels.cuda.architectures import GENERATIONS, Architecture, capability_number

_PARTS = 4  # compiled side by side


def add_variant(
    module: Any, architecture: Architecture, compiler: CudaCompiler, path: Path, folder: str, dump: IrDump
) -> None:
    """The file is a zip archive. A variant's folder holds its plan, and its machine code in a few parts."""
    is_known = architecture.name in compiler.architectures
    compiler_name = architecture.compiler_name if is_known else _stand_in(architecture, compiler)
    plan = json.loads(str(module.attrs[PLAN_ATTRIBUTE]))
    names = sorted(plan["launches"])
    parts = [names[index::_PARTS] for index in range(min(_PARTS, len(names)))]
    dump.text("plan.json", json.dumps(plan, indent=1))
    with ThreadPoolExecutor(available_cores()) as pool:
        jobs = []
        for index, part in enumerate(parts):
            source = cuda_source({name: module[name] for name in part}, plan["launches"])
            dump.text(f"kernels{index}.cu", source)
            jobs.append(pool.submit(compiler.compile, source, compiler_name))
        compiled = [job.result() for job in jobs]
    files = {"plan.json": json.dumps({**plan, "parts": parts, "overlaps": architecture.overlaps}).encode()}
    for index, code in enumerate(compiled):
        files[f"{index}.cubin"] = code.machine_code
        if architecture.portable or not is_known:
            files[f"{index}.ptx"] = code.ptx
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(f"{folder}/{name}"), content, zipfile.ZIP_DEFLATED)


def _stand_in(architecture: Architecture, compiler: CudaCompiler) -> str:
    """Returns the newest generation whose PTX a driver can translate for a GPU that is newer than the compiler."""
    for generation in GENERATIONS:
        is_earlier = capability_number(generation.name) < capability_number(architecture.name)
        has_the_instructions = generation.overlaps >= architecture.overlaps and not architecture.wgmma
        if is_earlier and has_the_instructions and generation.name in compiler.architectures:
            return generation.name
    raise GorgonError(f"CUDA {compiler.major} as installed cannot compile for {architecture.name}; upgrade it")

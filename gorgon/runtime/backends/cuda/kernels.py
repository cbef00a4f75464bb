"""Loads one variant of a CUDA library: its kernels' machine code, and the plan that says how to launch them.

The library's file is a zip archive with a folder for each variant. gorgon.compiler.backends.cuda writes it, and
describes the launch plan.
"""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError
from gorgon.formats.manifest import PLAN_VERSION, Manifest, encoder_name
from gorgon.runtime.backends.cuda.driver import CudaError
from gorgon.runtime.backends.cuda.graphs import KernelArguments, NodeChain
from gorgon.runtime.backends.cuda.stream import CudaStream

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_FIRST_OVERLAPPING_DRIVER = 12030  # CUDA 12.3 brought programmatic dependencies to graphs


class CodeRefused(GorgonError):
    """The driver runs neither a variant's machine code nor its PTX."""


class LoadedKernels:
    def __init__(self, stream: CudaStream, path: Path, variant: str, of_encoder: bool) -> None:
        self.variant = variant
        self._stream = stream
        self._functions: dict[str, int] = {}
        files, self.plan = _read_variant(path, encoder_name(variant) if of_encoder else variant)
        for index, names in enumerate(self.plan["parts"]):
            module = self._load_module(path, files[f"{index}.cubin"], files.get(f"{index}.ptx"))
            for name in names:
                function = stream.driver.create("cuModuleGetFunction", module, name.encode())
                shared_bytes = self.plan["launches"][name]["shared"]
                stream.driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
                self._functions[name] = function
        self._can_overlap = self.plan["overlaps"] and stream.gpu.driver_version >= _FIRST_OVERLAPPING_DRIVER

    def add_call(
        self,
        chain: NodeChain,
        call: Mapping[str, Any],
        buckets: Mapping[str, int],
        arguments: KernelArguments,
        overlap: bool,
    ) -> None:
        """Adds the launches of one of the plan's calls to a graph.

        `buckets` has the upper bound of each size, which selects the grids. `arguments` come from `call_arguments`.
        """
        for name in call["launches"]:
            launch = self.plan["launches"][name]
            bounds = [buckets[step_size(call, size)] for size in launch["sizes"]]
            grid = launch["grids"].get(" ".join(map(str, bounds)))
            if not grid:  # another launch of the call serves this bucket
                continue
            *blocks, split_count = grid
            arguments.values[-1] = split_count
            chain.add_kernel(
                self._functions[name],
                blocks,
                launch["threads"],
                launch["shared"],
                arguments,
                overlap and self._can_overlap,
            )

    def _load_module(self, path: Path, machine_code: bytes, ptx: bytes | None) -> int:
        """Falls back on the PTX, which the driver compiles for a GPU that the machine code does not run on."""
        for image in filter(None, (machine_code, ptx)):
            try:
                return self._stream.own("cuModuleLoadData", "cuModuleUnload", image)
            except CudaError as error:
                if error.out_of_memory:
                    raise
                failure = error
        gpu = self._stream.gpu
        raise CodeRefused(
            f"the driver of {gpu.name} cannot load {path} ({str(failure).partition(';')[0]}); "
            f"upgrade the driver, or compile it with CUDA {gpu.driver_major}"
        ) from failure


def load_best_variant(stream: CudaStream, path: Path, manifest: Manifest) -> LoadedKernels:
    """Goes on to the next best for as long as the driver refuses one. Without a loop, it loads the encoder's code."""
    gpu = stream.gpu
    offered = [variant.isa for variant in manifest.variants]
    variants = gpu.runnable_variants(offered)
    if not variants:
        raise GorgonError(f"{path} is for {', '.join(offered)}, not for {gpu.name}; compile it with `--target cuda`")
    for variant in variants[:-1]:
        with contextlib.suppress(CodeRefused):
            return LoadedKernels(stream, path, variant, not manifest.generates)
    return LoadedKernels(stream, path, variants[-1], not manifest.generates)


def step_size(call: Mapping[str, Any], size: str) -> str:
    """Returns the name of the step's size that a call passes for a kernel's own: "outputs" for "rows", perhaps."""
    return call["sizes"].get(size, size)


def call_arguments(call: Mapping[str, Any], addresses: Mapping[str, int]) -> KernelArguments:
    """`addresses` has that of each tensor and of each size. The last argument is left for each grid's `split_count`."""
    return KernelArguments([*(_argument_value(argument, addresses) for argument in call["arguments"]), 0])


def _argument_value(argument: int | str | list[Any], addresses: Mapping[str, int]) -> int:
    """An argument is a number, the name of a size, or a tensor's name with an offset in bytes."""
    if isinstance(argument, int):
        return argument
    if isinstance(argument, str):
        return addresses[argument]
    tensor, offset = argument
    return addresses[tensor] + offset


def _read_variant(path: Path, variant: str) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the files of the variant's folder by name, and its launch plan."""
    folder = f"{variant}/"
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.startswith(folder)]
            files = {name.removeprefix(folder): archive.read(name) for name in names}
        plan = json.loads(files["plan.json"])
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise GorgonError(f"cannot read {path}: {error}; compile it again") from error
    if plan["version"] != PLAN_VERSION:
        raise GorgonError(
            f"{path} is of version {plan['version']} and this Gorgon reads {PLAN_VERSION}; upgrade Gorgon"
        )
    return files, plan

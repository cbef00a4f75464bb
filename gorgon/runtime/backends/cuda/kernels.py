"""A variant's machine code, loaded, and the launches of its entry points."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError
from gorgon.formats.manifest import PLAN_VERSION
from gorgon.runtime.backends.cuda.driver import CudaError
from gorgon.runtime.backends.cuda.graphs import Chain
from gorgon.runtime.backends.cuda.stream import Stream

_MOST_DYNAMIC_SHARED = 8  # CUfunction_attribute
_OVERLAPPING_DRIVER = 12030  # from which a graph's kernels can overlap


class Kernels:
    def __init__(self, stream: Stream, path: Path, variant: str) -> None:
        self._stream, self._functions = stream, dict[str, int]()
        try:
            with zipfile.ZipFile(path) as archive:
                folder = f"{variant}/"
                files = {n.removeprefix(folder): archive.read(n) for n in archive.namelist() if n.startswith(folder)}
            self.plan = json.loads(files["plan.json"])
        except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise GorgonError(f"cannot read {path}: {error}; compile it again") from error
        if self.plan["version"] != PLAN_VERSION:
            raise GorgonError(
                f"{path} is of version {self.plan['version']} and this Gorgon reads {PLAN_VERSION}; upgrade Gorgon"
            )
        for index, names in enumerate(self.plan["parts"]):
            module = self._load(path, files[f"{index}.cubin"], files.get(f"{index}.ptx"))
            for name in names:
                function = self._functions[name] = stream.driver.create("cuModuleGetFunction", module, name.encode())
                stream.driver.cuFuncSetAttribute(function, _MOST_DYNAMIC_SHARED, self.plan["launches"][name]["shared"])
        self._overlaps = self.plan["overlaps"] and stream.gpu.driver_version >= _OVERLAPPING_DRIVER

    def _load(self, path: Path, machine_code: bytes, ptx: bytes | None) -> int:
        for image in filter(None, (machine_code, ptx)):
            try:
                return self._stream.own("cuModuleLoadData", "cuModuleUnload", image)
            except CudaError as error:
                if error.out_of_memory:
                    raise
                failure = error
        raise GorgonError(
            f"the driver of {self._stream.gpu.name} cannot load {path} ({str(failure).partition(';')[0]}); "
            f"upgrade the driver, or compile it with CUDA {self._stream.gpu.driver_major}"
        ) from failure

    def add_call(
        self,
        chain: Chain,
        call: Mapping[str, Any],
        bounds: Mapping[str, int],
        addresses: Mapping[str, int],
        overlap: bool,
    ) -> None:
        """`addresses` has those of the tensors and of the sizes."""

        def value(argument: int | str | tuple[str, int]) -> int:
            if isinstance(argument, int):
                return argument
            return addresses[argument] if isinstance(argument, str) else addresses[argument[0]] + argument[1]

        arguments = [value(argument) for argument in call["arguments"]]
        for name in call["launches"]:
            launch = self.plan["launches"][name]
            bucket = " ".join(str(bounds[call["sizes"].get(size, size)]) for size in launch["sizes"])
            if grid := launch["grids"].get(bucket):
                *blocks, setting = grid
                shape = blocks, launch["threads"], launch["shared"]
                chain.launch(self._functions[name], *shape, [*arguments, setting], overlap and self._overlaps)

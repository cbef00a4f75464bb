"""Compiles a kernel into a library of its own, keeps that in the JIT cache, and calls it."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from gorgon.cache import Cache
from gorgon.compiler.backends.cpu.codegen import llvm_source, write_object
from gorgon.compiler.backends.cpu.platforms import HOST
from gorgon.compiler.backends.cpu.toolchain import link
from gorgon.compiler.request import SOURCE_PACKAGES
from gorgon.errors import GorgonError
from gorgon.runtime.backends.cpu.library import default_threads
from gorgon.support.host import default_isa
from gorgon.support.sources import source_digest
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.builder import Kernel
from gorgon.tir_kernels.dsl.expressions import cast

_SYMBOL = "gorgon_operator"
_LIBRARY = "operator.so"
_MOST_LOADED = 16  # each has a pool of threads
_MOST_THREADS = 1024


def load(make: Callable[..., Kernel], *options: Any, threads: int | None) -> "CompiledOperator":
    """Returns the kernel `make(*options)`, compiled and loaded."""
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS):
        raise GorgonError(f"threads is {threads!r}; give a whole number from 1 to {_MOST_THREADS}")
    return _load(make, options, default_isa(), threads)


@functools.lru_cache(_MOST_LOADED)
def _load(make: Callable[..., Kernel], options: tuple[Any, ...], isa: str, threads: int | None) -> "CompiledOperator":
    kernel = make(*options)
    sources = source_digest("ops", *SOURCE_PACKAGES)
    key = {"kernel": kernel.name, "options": repr(options), "isa": isa, "tvm": version("apache-tvm"), "source": sources}
    folder = Cache().obtain("operator", key, f"{kernel.name} ({isa})", lambda folder: _build(kernel, isa, folder))
    return CompiledOperator(kernel, folder / _LIBRARY, threads)


def _build(kernel: Kernel, isa: str, folder: Path) -> None:
    """Compiles the kernel behind an entry point that the thread pool can run.

    The entry point reads every argument from a table, sizes too.
    """
    k = CpuBuilder("entry")
    inner = tvm.ir.GlobalVar(kernel.name)
    table = k.tensor("arguments", "uint64", (len(kernel.parameters),))
    k.tensor("sizes", "int32", (0,))
    arguments = [
        tirx.reinterpret(variable.ty, table[index]) if parameter.shape is not None else cast(table[index], "int64")
        for index, (parameter, variable) in enumerate(zip(kernel.parameters, kernel.function.params, strict=True))
    ]
    k.evaluate(tvm.ir.Call(inner, arguments, ret_ty="int32"))
    entry = k.finish().function.with_attr("global_symbol", _SYMBOL)
    compiled = folder / "operator.o"
    module = tvm.IRModule({inner: kernel.function, tvm.ir.GlobalVar(_SYMBOL): entry})
    write_object(llvm_source(module, HOST, isa), compiled)
    link([compiled], folder / _LIBRARY, HOST)
    compiled.unlink()


class CompiledOperator:
    def __init__(self, kernel: Kernel, path: Path, threads: int | None) -> None:
        self._parameters = kernel.parameters
        self._lock = threading.Lock()
        try:
            code = ctypes.CDLL(str(path))
        except OSError as error:
            raise GorgonError(f"cannot load {path}: {error}; run `gorgon cache clear`") from error
        self._code = code
        code.gorgon_pool_create.restype = ctypes.c_void_p
        code.gorgon_pool_destroy.argtypes = [ctypes.c_void_p]
        code.gorgon_pool_run.argtypes = [ctypes.c_void_p] * 4
        self._entry = ctypes.cast(code[_SYMBOL], ctypes.c_void_p)
        threads = threads or default_threads(code)
        self._pool = code.gorgon_pool_create(threads)
        if not self._pool:
            raise GorgonError(f"cannot start {threads} threads; ask for fewer")
        weakref.finalize(self, code.gorgon_pool_destroy, self._pool).atexit = False

    def __call__(self, sizes: Mapping[str, int], tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Takes the inputs by name, unchecked, and returns the outputs."""
        outputs = {}
        for parameter in self._parameters:
            if parameter.access == "output" and parameter.shape:
                shape = [sizes[size] if isinstance(size, str) else size for size in parameter.shape]
                outputs[parameter.name] = np.empty(shape, parameter.dtype)
        addresses = {name: array.ctypes.data for name, array in {**tensors, **outputs}.items()}
        values = {**sizes, **addresses}
        table = (ctypes.c_uint64 * len(self._parameters))(*(values[each.name] for each in self._parameters))
        with self._lock:
            self._code.gorgon_pool_run(self._pool, self._entry, table, None)
        return outputs

"""Compiles kernels into one library and calls them on numpy arrays, with canaries around every tensor."""

import ctypes
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tvm

from gorgon.compiler.backends.cpu.codegen import llvm_source, write_object
from gorgon.compiler.backends.cpu.platforms import HOST
from gorgon.compiler.backends.cpu.toolchain import link
from gorgon.formats.manifest import SIZES
from gorgon.formats.state import Capacity
from gorgon.support.host import runnable_isas
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cpu.schedules import CpuSchedules
from gorgon.tir_kernels.ops.base import Operator
from tests.tir_kernels.cpu import emulator, x86

CANARY = 0xFF  # NaN as a float, so an output left unwritten or a read out of bounds shows too
MARGIN = 4096
NO_LOOP = Capacity(sequences=0, rows=0, context=0, vocabulary=0)
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class Guarded:
    def __init__(self, dtype, shape):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.full(size + 2 * MARGIN + 64, CANARY, np.uint8)
        start = MARGIN + -memory.ctypes.data % 64
        self.array = memory[start : start + size].view(dtype).reshape(shape)
        self.margins = memory[:start], memory[start + size :]
        self.memory = memory[start - MARGIN :]
        self.start = MARGIN

    def intact(self):
        return all((margin == CANARY).all() for margin in self.margins)


class Native(ctypes.CDLL):
    """Calls a library's functions in this process. `Emulator` does so under qemu."""

    def __init__(self, path):
        super().__init__(str(path))
        self.gorgon_pool_create.restype = ctypes.c_void_p
        self.gorgon_pool_destroy.argtypes = [ctypes.c_void_p]
        self.gorgon_pool_run.argtypes = [ctypes.c_void_p, ENTRY, ctypes.c_void_p, ctypes.c_void_p]
        self._pool = None

    def set_threads(self, count):
        self.gorgon_pool_destroy(self._pool)
        self._pool = self.gorgon_pool_create(count) if count else None
        assert self._pool or not count

    def call(self, symbol, arguments):
        words = [ctypes.c_int64(a if isinstance(a, int) else a.array.ctypes.data) for a in arguments]
        return self.gorgon_pool_run(self._pool, ENTRY(lambda *_: self[symbol](*words)), None, None)


class Library:
    def __init__(self, isa, kernels, capacity=NO_LOOP, emulated=False):
        """An operator stands for its kernel. If it has several, each stage's name follows the operator's."""
        self.operators = {name: given for name, given in kernels.items() if isinstance(given, Operator)}
        self.kernels = {}
        for name, given in kernels.items():
            if isinstance(given, Operator):
                stages = CpuSchedules(ISAS[isa], capacity).kernels(given)
                self.kernels |= {name + stage.name.removeprefix(given.label): stage for stage in stages}
            else:
                self.kernels[name] = given
        functions = {
            f"test_{name}": k.function.with_attr("global_symbol", f"test_{name}") for name, k in self.kernels.items()
        }
        platform = HOST if isa in (*runnable_isas(), *x86.VARIANTS) else emulator.require_tools()
        self.isa = isa
        self.source = llvm_source(tvm.IRModule(functions), platform, isa)
        rewritten = isa in x86.EMULATED and (emulated or isa not in runnable_isas())
        with tempfile.TemporaryDirectory() as folder:
            compiled = Path(folder) / "kernels.o"
            path = Path(folder) / "kernels.so"
            write_object(x86.for_avx2(self.source) if rewritten else self.source, compiled)
            link([compiled], path, platform)
            self.native = Native(path) if platform is HOST else emulator.Emulator(path, emulator.OLDEST_CPU[isa])

    @contextmanager
    def threads(self, count):
        self.native.set_threads(count)
        try:
            yield
        finally:
            self.native.set_threads(0)

    def __call__(self, name, step=None, /, **given):
        """Returns the outputs, and updates other written tensors in place. `step` supplies the loop's state."""
        parameters = self.kernels[name].parameters
        values = {**vars(step), "rows": step.rows, "outputs": step.outputs} if step else {}
        for parameter in parameters:
            if parameter.shape and parameter.shape[0] in SIZES and parameter.name in given:
                values[parameter.shape[0]] = len(given[parameter.name])
        values |= given

        arguments = {parameter: _argument(parameter, values) for parameter in parameters}
        assert self.native.call(f"test_{name}", list(arguments.values())) == 0

        outputs = []
        for parameter, tensor in arguments.items():
            if parameter.shape is None:
                continue
            assert tensor.intact(), f"{name} wrote outside {parameter.name}"
            if parameter.access == "output":
                outputs.append(tensor.array)
            elif parameter.access == "update":
                values[parameter.name][...] = tensor.array
            else:
                assert tensor.array.tobytes() == values[parameter.name].tobytes(), f"{name} changed {parameter.name}"
        return outputs[0] if len(outputs) == 1 else outputs


def _argument(parameter, values):
    if parameter.shape is None:
        return int(values[parameter.name])
    if parameter.access == "output":
        return Guarded(parameter.dtype, [values[size] if isinstance(size, str) else size for size in parameter.shape])
    given = values[parameter.name]
    assert given.dtype == parameter.dtype, parameter.name
    tensor = Guarded(parameter.dtype, given.shape)
    tensor.array[...] = given
    return tensor

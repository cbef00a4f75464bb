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
from gorgon.formats import state
from gorgon.formats.state import Place
from gorgon.support.host import runnable_isas
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cpu.schedules import CpuSchedules
from gorgon.tir_kernels.ops.base import Operator
from tests.support.numerics import assert_close, assert_same_bits, normal  # noqa: F401
from tests.tir_kernels import emulator

CANARY = 0xFF  # NaN as a float, so an output left unwritten or a read out of bounds shows too
MARGIN = 4096
NO_LOOP = state.Capacity(sequences=0, rows=0, context=0, vocabulary=0)
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class Guarded:
    def __init__(self, dtype, shape):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.full(size + 2 * MARGIN + 64, CANARY, np.uint8)
        start = MARGIN + -memory.ctypes.data % 64
        self.array = memory[start : start + size].view(dtype).reshape(shape)
        self.margins = memory[:start], memory[start + size :]
        self.memory, self.start = memory[start - MARGIN :], MARGIN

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
    def __init__(self, isa, kernels, capacity=NO_LOOP):
        """An operator stands for its kernel. If it has several, each stage's name follows the operator's."""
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
        platform = HOST if isa in runnable_isas() else emulator.require_tools()
        with tempfile.TemporaryDirectory() as folder:
            compiled, path = Path(folder) / "kernels.o", Path(folder) / "kernels.so"
            write_object(llvm_source(tvm.IRModule(functions), platform, isa), compiled)
            link([compiled], path, platform)
            self.native = Native(path) if platform is HOST else emulator.Emulator(path, emulator.OLDEST_CPU[isa])

    @contextmanager
    def threads(self, count):
        self.native.set_threads(count)
        try:
            yield
        finally:
            self.native.set_threads(0)

    def __call__(self, name, loop=None, /, **given):
        """Returns the outputs, and updates other written tensors in place. `loop` supplies the loop's state."""
        values = {**(vars(loop) if loop else {}), **given}
        parameters = self.kernels[name].parameters
        for p in parameters:
            if p.shape and isinstance(p.shape[0], str) and p.name in given:
                values.setdefault(p.shape[0], len(given[p.name]))
        tensors, arguments = {}, []
        for p in parameters:
            if p.shape is None:
                arguments.append(int(values[p.name]))
                continue
            if p.access == "output":
                tensor = Guarded(p.dtype, [values[size] if isinstance(size, str) else size for size in p.shape])
            else:
                assert values[p.name].dtype == p.dtype, p.name
                tensor = Guarded(p.dtype, values[p.name].shape)
                tensor.array[...] = values[p.name]
            tensors[p] = tensor
            arguments.append(tensor)
        assert self.native.call(f"test_{name}", arguments) == 0
        for p, tensor in tensors.items():
            assert tensor.intact(), f"{name} wrote outside {p.name}"
            if p.access == "update":
                values[p.name][...] = tensor.array
            elif p.access == "read":
                assert tensor.array.tobytes() == values[p.name].tobytes(), f"{name} changed its input {p.name}"
        outputs = [tensor.array for p, tensor in tensors.items() if p.access == "output"]
        return outputs[0] if len(outputs) == 1 else outputs


class Loop:
    """The loop's state, with neutral settings."""

    def __init__(self, capacity):
        for name, (dtype, shape) in state.tensors(capacity).items():
            setattr(self, name, np.zeros(shape, dtype))
        self.top_p[:] = self.repetition_penalty[:] = 1
        self.token_limit[:], self.length_limit[:] = capacity.vocabulary, capacity.context
        self.batch_slot[:] = np.arange(capacity.sequences)


def lineage(parents, node):
    """The nodes from below the root down to `node`."""
    return [*lineage(parents, parents[node]), node] if node > 0 else []


def lay_out(s, entries):
    """Writes a pass over (slot, start, chain, parents) entries. `parents[0]` is the root's -1. Returns its rows."""
    row, tiles = 0, []
    for entry, (slot, start, chain, parents) in enumerate(entries):
        first, root, position = row, row + chain - 1, start + chain - 1
        for at in range(start, start + chain):
            s.row_place[row, : Place.PATH], s.row_parent[row], s.row_node[row] = (slot, at, at, at + 1), -1, 0
            row += 1
        for node in range(1, len(parents)):
            path = [position + ancestor for ancestor in lineage(parents, node)]
            s.row_place[row, : Place.PATH + len(path)] = (slot, position + len(path), path[-1], position + 1, *path)
            s.row_parent[row], s.row_node[row] = root + parents[node], node
            row += 1
        s.batch_slot[entry], s.root_row[entry], s.root_output[entry], s.tree_size[entry] = (
            slot,
            root,
            root,
            len(parents),
        )
        tiles += range(first, row, state.PAGE)
    s.row_count[0], s.tile_count[0], s.tile_start[: len(tiles) + 1] = row, len(tiles), [*tiles, row]
    return row


def random_tree(rng, size):
    parents = [-1]
    while len(parents) < size:
        parent = len(parents) - 1 if rng.random() < 0.7 else int(rng.integers(len(parents)))
        if len(lineage(parents, parent)) < state.MAX_DEPTH:
            parents.append(parent)
    return parents


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)

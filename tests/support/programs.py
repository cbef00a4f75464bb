"""Compiles a hand-written Relax program through the whole pipeline, and loads it on a back end."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from gorgon.compiler.backends import find_backend
from gorgon.compiler.build import compile_model
from gorgon.compiler.graph import HostTensor
from gorgon.compiler.importer import ImportedModel
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import POOLED, Manifest
from gorgon.formats.state import Capacity
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.runtime.backends import find_device
from gorgon.runtime.scheduling.memory import MemoryPlan
from gorgon.support.host import runnable_isas
from tests.support.cuda.plain import PlainSchedules

CONTEXT = 256
VOCABULARY = 32
MAX_ROWS = 80
CAPACITY = Capacity(sequences=3, rows=MAX_ROWS, context=CONTEXT, vocabulary=VOCABULARY)
POOL_UNITS = 32  # of each kind: pages, or recurrent states
THREADS = 2


@dataclass(frozen=True)
class Machine:
    backend: str
    isa: str | None = None  # of a CPU, if not its best
    emulated: tuple[int, int] | None = None  # the compute capability of an emulated GPU
    plain: bool = False  # whether the kernels of tir_kernels/gpu are built without CUDA's overrides
    marks: pytest.MarkDecorator | tuple = ()


# A test that takes `device` runs on each of these.
MACHINES = {
    "cpu": Machine("cpu"),
    **{f"cpu-{isa}": Machine("cpu", isa=isa, marks=pytest.mark.slow) for isa in runnable_isas()[1:]},
    "emulated": Machine("cuda", emulated=(9, 0)),
    "emulated-sm_80": Machine("cuda", emulated=(8, 6), marks=pytest.mark.slow),
    "emulated-plain": Machine("cuda", emulated=(8, 6), plain=True, marks=pytest.mark.slow),
    "real": Machine("cuda", marks=pytest.mark.gpu),
}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=each.marks) for name, each in MACHINES.items()])
def device(request):
    machine = MACHINES[request.param]
    with pytest.MonkeyPatch.context() as patch:
        if machine.isa:
            patch.setenv("GORGON_ISA", machine.isa)
        if machine.emulated:
            emulator = request.getfixturevalue("emulator")
            emulator.plug_in(patch)
            emulator.become(machine.emulated)
        if machine.plain:
            patch.setattr("gorgon.tir_kernels.cuda.schedules.CudaSchedules", PlainSchedules)
        yield find_device(machine.backend).probe()


def host_rows(graph, name, *shape, dtype="float32", count="rows"):
    """Declares a tensor that the test writes, with that shape for each of the step's rows, or of its outputs."""
    graph.program.tensors[name] = HostTensor(name, "state", dtype, (f"max_{count}", *shape))
    return graph.published(name)


def publish_whole(graph, name, tensor):
    """Makes a tensor of a fixed shape a result, as `Graph.publish` does with rows."""
    shape = tuple(map(int, tensor.ty.shape.values))
    graph.program.tensors[name] = HostTensor(name, "state", str(tensor.ty.dtype), shape)
    graph.results[name] = tensor


def compile_for(target, program, folder, capacity=CAPACITY, **options):
    sizes = {"sequences": capacity.sequences, "max_rows": capacity.rows, "max_outputs": capacity.outputs}
    request = LibraryRequest({"model_type": "program"}, "f16", target, **sizes, **options)
    compile_model(ImportedModel(program, capacity.context, capacity.vocabulary), request, folder)


@contextmanager
def loaded(program, device, folder, weights=None, capacity=CAPACITY, **options):
    """Yields the library. `weights` has the stored array of each of the program's recipes."""
    compile_for(device.target(find_backend(device.backend).variants), program, folder, capacity, **options)
    manifest = Manifest.read(folder)

    weights = weights or {}
    weights_path = folder / "weights.safetensors"
    specs = [(name, array.dtype, array.shape) for name, array in weights.items()]
    write_tensor_file(weights_path, specs, weights.values(), {})
    files = ModelFiles("program", manifest, folder / manifest.library_file, (weights_path,), folder)
    memory = MemoryPlan(capacity.context, shortened=False, blocks=dict.fromkeys(POOLED, POOL_UNITS), cached_blocks={})
    library = device.load(files, memory, THREADS)
    try:
        yield library
    finally:
        library.close()

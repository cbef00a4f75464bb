"""Compiles a hand-written Relax program through the whole pipeline, and loads it on a back end."""

from contextlib import contextmanager

import pytest

from gorgon.compiler.backends import find_backend
from gorgon.compiler.build import compile_model
from gorgon.compiler.graph import HostTensor
from gorgon.compiler.importer import ImportedModel
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Manifest
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.runtime.backends import find_device
from gorgon.runtime.scheduling.memory import MemoryPlan

CONTEXT = 256
VOCABULARY = 32
MAX_ROWS = 80
THREADS = 2


@pytest.fixture(scope="module", params=["cpu", "emulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """The CPU, the emulated GPU and, under the marker `gpu`, a real one."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "emulated":
            request.getfixturevalue("emulator").plug_in(patch)
        yield find_device("cpu" if request.param == "cpu" else "cuda").probe()


def host_rows(graph, name, *shape, dtype="float32"):
    """Declares a tensor that the test writes, with that shape for each of the step's rows."""
    graph.program.tensors[name] = HostTensor(name, "state", dtype, ("max_rows", *shape))
    return graph.published(name)


@contextmanager
def loaded(program, device, folder, weights=None, **options):
    """Yields the library. `weights` has the stored array of each of the program's recipes."""
    target = device.target(find_backend(device.backend).variants)
    request = LibraryRequest({"model_type": "program"}, "f16", target, sequences=3, max_rows=MAX_ROWS, **options)
    compile_model(ImportedModel(program, CONTEXT, VOCABULARY), request, folder)
    manifest = Manifest.read(folder)

    weights = weights or {}
    weights_path = folder / "weights.safetensors"
    specs = [(name, array.dtype, array.shape) for name, array in weights.items()]
    write_tensor_file(weights_path, specs, weights.values(), {})
    files = ModelFiles("program", manifest, folder / manifest.library_file, (weights_path,), folder)
    library = device.load(files, MemoryPlan(CONTEXT, shortened=False, blocks={}, cached_blocks={}), THREADS)
    try:
        yield library
    finally:
        library.close()
